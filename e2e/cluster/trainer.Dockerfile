# The trainer images of the kind cluster. Neither contains the Relight under test.
ARG PYTHON=3.12
FROM python:${PYTHON}-slim AS trainer
ARG PACKAGES
RUN pip install --no-cache-dir --extra-index-url https://download.pytorch.org/whl/cpu ${PACKAGES}

FROM trainer AS other-relight
COPY other_relight /tmp/relight
RUN mv /tmp/relight "$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')"
