import os

from setuptools import setup
from setuptools.command.build_py import build_py

PTH = "_torchfix_run.pth"


class BuildWithPth(build_py):
    """setuptools has no option for a file at the top of site-packages."""

    def run(self):
        super().run()
        self.copy_file(PTH, os.path.join(self.build_lib, PTH))

    def get_outputs(self, *args, **kwargs):
        return [*super().get_outputs(*args, **kwargs), os.path.join(self.build_lib, PTH)]


setup(cmdclass={"build_py": BuildWithPth})
