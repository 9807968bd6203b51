import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

# With the checkout as its base, ccache finds the objects of `make build` for any copy of it that
# is built in build/<name>.
LAUNCHER = '#!/bin/sh\nCCACHE_BASEDIR="$(cd ../.. && pwd)" exec ccache "$@"\n'


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    """Runs a command outside the checkout, and returns all that it printed."""
    home = tmp_path_factory.mktemp("elsewhere")
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    if shutil.which("ccache"):
        launcher = home / "launcher"
        launcher.write_text(LAUNCHER)
        launcher.chmod(0o755)
        environment.setdefault("CXX", "c++")  # The name is part of what ccache compares.
        environment |= {"CMAKE_CXX_COMPILER_LAUNCHER": launcher, "SKBUILD_BUILD_DIR": "build/wheel"}

    def run(*command, fails=False):
        result = subprocess.run(
            command,
            cwd=home,
            env=environment,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        assert (result.returncode != 0) == fails, result.stdout
        return result.stdout

    return run


@pytest.fixture(scope="session")
def source(run, tmp_path_factory):
    """A new repository that holds the checkout's files as they are now."""
    copy = tmp_path_factory.mktemp("source")
    for name in run("git", "-C", ROOT, "ls-files", "-co", "--exclude-standard").splitlines():
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(ROOT / name, copy / name)
    git = ("git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@localhost")
    run(*git, "init")
    run(*git, "add", "--all")
    run(*git, "commit", "--no-gpg-sign", "--no-verify", "--message=Snapshot")
    return copy
