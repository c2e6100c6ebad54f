name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    # As root and privileged, so that the tests can make their namespaces, small disks and clusters.
    container:
      image: python:3.11-bookworm
      options: --privileged
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        target: [lint, docs, test, test-services, test-yolo]
    steps:
      - uses: actions/checkout@v4
      - run: apt-get update -qq && apt-get install -y -qq iproute2
      - if: matrix.target == 'test-services'
        uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - run: make ${{ matrix.target }}
