# Perdure's tuning environment. `perdure agent serve` runs it locally, and the Dockerfile runs it in a container.
spec_version: 1
name: perdure_tuning
type: space
runtime: fastapi
port: 8000

# There is no `execution` block: the container needs a token, and `openenv validate` cannot pass one to it.
validation:
  reward:
    # One answer can include the rewards of two actions, plus the final score.
    range: [-0.5, 1.5]
    floor_margin: 0.5
  # Limits for one episode. These are not measured values.
  resources:
    cpu: 2
    memory_mb: 4096
    disk_mb: 4096
    episode_timeout_s: 3600
  # Every task but easy_digits downloads its data when it is first played.
  network:
    mode: public
  capabilities:
    verifier:
      kind: reward_channel
    declared_tools:
      - configure_training
      - run_epochs
      - adjust_learning_rate
      - toggle_augmentation
      - get_training_status
      - submit_model
  types:
    tags: [hyperparameter-tuning]
