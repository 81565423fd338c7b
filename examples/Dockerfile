# An image for `flowrt serve`. UNTESTED: it has never been built or run.
#
#   docker build -f examples/Dockerfile -t flowrt .
#   docker run -p 127.0.0.1:8000:8000 -e FLOWRT_API_KEY -v "$PWD/models:/models:ro" flowrt /models

FROM python:3.12-slim

COPY pyproject.toml README.md LICENSE /source/
COPY flowrt /source/flowrt
COPY kernels /source/kernels
RUN pip install --no-cache-dir "/source[serve,text,images]" && useradd --create-home flowrt
USER flowrt
WORKDIR /home/flowrt

# The kernels are compiled for the processor that builds the image. Another kind compiles its own
# as the server starts, before it reports that it is ready.
RUN flowrt warm

EXPOSE 8000
HEALTHCHECK --start-period=5m CMD ["python", "-c", \
    "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/v2/health/ready', timeout=5)"]
# The exec form makes flowrt the process that gets SIGTERM.
ENTRYPOINT ["flowrt", "serve", "--host", "0.0.0.0"]
