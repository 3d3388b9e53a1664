"""A daemon with the user and the capabilities that the package's unit gives it."""

import os
import platform
import shutil
import subprocess
from pathlib import Path

from support import GPUFERRY, Daemon, on_double

_USER = 41002
_AS_SERVICE = [
    "setpriv",
    f"--reuid={_USER}",
    f"--regid={_USER}",
    "--clear-groups",
    "--no-new-privs",
    "--inh-caps=-all,+setuid,+setgid",
    "--ambient-caps=-all,+setuid,+setgid",
]
CAN_SWITCH_USER = (
    os.geteuid() == 0
    # Under gVisor, whose kernel has this date, a daemon serves only its own user.
    and "Sun Jan 10 15:06:54 PST 2016" not in platform.version()
    and shutil.which("setpriv") is not None
    and subprocess.run([*_AS_SERVICE, "true"], capture_output=True).returncode == 0
)


class ServiceDaemon(Daemon):
    """It runs from copies of the program and of the double, since it may not be able to reach the originals.

    For the same reason it serves no folder, and its clients pass it their files.
    """

    USER = _USER

    def command(self):
        home = Path(self.run.name)
        self.config.write_text("socket = 's.sock'\n")
        shutil.copy(os.environ.get("GPUFERRY_TEST_PROGRAM", GPUFERRY), home / "gpuferry")
        if on_double():
            double = Path(self.environment["LD_LIBRARY_PATH"].split(":")[0])
            shutil.copy(double / "libcuda.so.1", home)
            for name in "libcufile.so.0", "libnvidia-ml.so.1":
                (home / name).symlink_to("libcuda.so.1")
            preloaded = self.environment["LD_PRELOAD"].split(":")
            copies = [shutil.copy(path, home) for path in preloaded if "proc-modules" in path]
            self.environment |= {"LD_LIBRARY_PATH": str(home), "LD_PRELOAD": ":".join(copies)}
        for path in home, *home.iterdir():
            os.chown(path, _USER, _USER)
        return [*_AS_SERVICE, "env", "-C", home, home / "gpuferry", "serve", "--config", self.config]
