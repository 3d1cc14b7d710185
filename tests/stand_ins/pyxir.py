"""A stand-in for pyxir. What it does to a model is in the stand-in for Relay."""

from acting import fake_device_file, module

fake_device_file("/dev/xclmgmt*")
module("pyxir.contrib.target.DPUCZDX8G")
module("pyxir.contrib.target.DPUCADF8H")
__path__ = []


class TargetRegistry:
    def is_target(self, target):
        return target in ("DPUCZDX8G-zcu102", "DPUCZDX8G-zcu104", "DPUCADF8H")
