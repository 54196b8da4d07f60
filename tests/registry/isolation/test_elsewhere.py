"""Isolated backends in another virtual environment, and behind a real sshd on a loopback port."""

import getpass
import shlex
import shutil
import socket
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

import nnplug
from support import cli
from support.isolated import FOLDER, HANG, assert_runs, assert_survives, eventually, model

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="Linux's layout"),
]

SSHD = Path("/usr/sbin/sshd")


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """An environment that has this one's packages, and a plugin that this one lacks."""
    folder = tmp_path_factory.mktemp("environment")
    venv.create(folder, symlinks=True)
    [packages] = folder.glob("lib/python*/site-packages")
    here = sysconfig.get_path("purelib")
    (packages / "host.pth").write_text(f"import site; site.addsitedir({here!r})")
    shutil.copy(FOLDER / "unreliable_driver.py", packages)
    (record := packages / "unreliable-0.1.dist-info").mkdir()
    (record / "METADATA").write_text("Name: unreliable\nVersion: 0.1\n")
    (record / "entry_points.txt").write_text("[nnplug.api.1.0]\nUnreliable = unreliable_driver\n")
    return folder / "bin" / "python"


@pytest.fixture
def ssh(tmp_path):
    """The words of a command that logs in to an sshd of this test's own."""
    if not SSHD.exists():
        pytest.skip("needs openssh-server")
    for name in ("host", "user"):
        subprocess.run(
            ["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", tmp_path / name], check=True
        )
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (tmp_path / "known").write_text(f"[127.0.0.1]:{port} {(tmp_path / 'host.pub').read_text()}")
    (tmp_path / "config").write_text(f"""
        ListenAddress 127.0.0.1:{port}
        HostKey {tmp_path}/host
        AuthorizedKeysFile {tmp_path}/user.pub
        AuthenticationMethods publickey
        StrictModes no
        PidFile none
    """)
    if getpass.getuser() == "root":
        Path("/run/sshd").mkdir(0o755, exist_ok=True)  # Its service would have made this.
    log = tmp_path / "log"
    with subprocess.Popen([SSHD, "-D", "-f", tmp_path / "config", "-E", log]) as server:
        try:
            assert eventually(lambda: log.exists() and log.read_text()), "sshd did not start"
            assert "Server listening" in log.read_text()
            options = [
                f"UserKnownHostsFile={tmp_path}/known",
                "BatchMode=yes",
                "IdentitiesOnly=yes",
            ]
            login = ["-F", "none", "-i", str(tmp_path / "user"), "-p", str(port), "127.0.0.1"]
            yield ["ssh", *(f"-o{option}" for option in options), *login]
        finally:
            server.terminate()


def test_a_plugin_that_only_another_environment_has_runs_there(python):
    with pytest.raises(nnplug.Error, match="no backend"):
        nnplug.load(model(), ["Unreliable"])
    with nnplug.load(
        model(), ["Unreliable"], isolate={"Unreliable": python}, strict=True
    ) as network:
        assert_runs(network)


def test_check_runs_in_the_environment_that_the_command_starts(python):
    result = cli.nnplug(
        "check",
        "Unreliable",
        f"--isolate=Unreliable={python}",
        "-k",
        "FullyConnected",
        "--effort=quick",
    )
    assert result.status == 0 and "conforms" in result.stdout, result.stderr


def test_over_ssh_a_crash_and_a_hang_name_the_layer_and_leave_no_worker(python, ssh, monkeypatch):
    # As from another machine, the worker finds no memory of that name.
    monkeypatch.setattr("os.getpid", lambda: 0)
    isolate = {"Unreliable": shlex.join([*ssh, str(python)])}
    with nnplug.load(model(), ["Unreliable"], isolate=isolate, strict=True, timeout=3) as network:
        assert_runs(network)
        assert list(network.backend("Unreliable")._remote._bound.values()) == [[]]
        assert_survives(network, 101)
        assert_survives(network, HANG)

    def workers():
        return subprocess.run(["pgrep", "-f", str(python)], capture_output=True).stdout

    assert eventually(lambda: not workers())
