#!/bin/sh
# Builds .venv with the locked versions and Horovod. Usage: build-env.sh PYTHON, from the checkout's root.
set -eu
python=$1

missing=""
lack() { missing="$missing
  - $1"; }
if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
    lack "Python 3.11 or newer (\`$python\` is absent or older; choose another with make PYTHON=...)"
else
    "$python" -c 'import ensurepip' 2>/dev/null || lack "Python's venv module (package python3-venv)"
    "$python" -c 'import os, sys, sysconfig; sys.exit(not os.path.exists(sysconfig.get_path("include") + "/Python.h"))' ||
        lack "Python's headers (package python3-dev or python3-devel)"
fi
java_major=$("${JAVA_HOME:+$JAVA_HOME/bin/}java" -version 2>&1 | sed -n 's/.* version "\([0-9]*\).*/\1/p')
[ "${java_major:-0}" -ge 17 ] || lack "Java 17 or newer, on the PATH or in JAVA_HOME (package openjdk-17-jre-headless)"
command -v "${CXX:-c++}" >/dev/null || command -v g++ >/dev/null || lack "a C++ compiler (package g++ or gcc-c++)"
if command -v "${CXX:-c++}" >/dev/null; then
    echo '#include <openssl/ssl.h>' | "${CXX:-c++}" -I"${OPENSSL_ROOT_DIR:-/usr}/include" -E -x c++ - >/dev/null 2>&1 ||
        lack "OpenSSL's headers (package libssl-dev or openssl-devel)"
fi
if [ -n "$missing" ]; then
    echo "This machine lacks:$missing" >&2
    exit 2
fi

# The checkout's path is part of the stamp, because a virtual environment cannot be moved.
wanted=$({ pwd; cat requirements/main.txt pyproject.toml setup.py; } | cksum)
if [ "$(cat .venv/stamp 2>/dev/null)" != "$wanted" ]; then
    echo "Installing the locked packages into .venv (about 7 GB, most of it torch's CUDA libraries)." >&2
    .venv/bin/pip --version >/dev/null 2>&1 || "$python" -m venv --clear .venv
    # uv is several times quicker, but does not read pip's settings; pip serves a site that has its own index.
    if .venv/bin/pip config list | grep -q 'index-url'; then
        install=".venv/bin/pip install --quiet"
    else
        .venv/bin/pip install --quiet --disable-pip-version-check --constraint requirements/main.txt uv
        install=".venv/bin/uv pip install --quiet --python .venv/bin/python --compile-bytecode"
    fi
    $install --requirement requirements/main.txt
    $install --no-deps --no-build-isolation --editable .
    echo "$wanted" >.venv/stamp
fi
.venv/bin/sparkdl-sync install-horovod
