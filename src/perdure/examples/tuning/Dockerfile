# Perdure's tuning environment as an OpenEnv server. Perdure's own tests do not build this image.
#
#   pip wheel --no-deps --wheel-dir . /path/to/your/clone/of/perdure
#   docker build -t perdure-tuning .
#   export PERDURE_TOKEN=$(openssl rand -hex 16)
#   docker run --init -e PERDURE_TOKEN -p 127.0.0.1:8000:8000 perdure-tuning
#
# Clients send the token in the header "Authorization: Bearer ...". Without a token, the server does not start.
FROM python:3.12-slim

COPY perdure-*.whl /wheels/
RUN pip install --no-cache-dir "$(ls /wheels/perdure-*.whl)[agent]"

# Episodes and downloaded data go under this user's home folder. Mount a volume there to keep them.
RUN useradd --create-home tuning
USER tuning
WORKDIR /home/tuning

EXPOSE 8000
CMD ["perdure", "agent", "serve", "--host", "0.0.0.0", "--port", "8000"]
