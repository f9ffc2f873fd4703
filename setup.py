import os

from setuptools import setup

from wheels import variants
from wheels.extension import BuildExtension, CudaExtension

try:
    variant = variants.from_environment(os.environ)
except ValueError as error:
    raise SystemExit(f"deep-ep: {error}") from None

setup(
    ext_modules=[CudaExtension("core", variant)],
    cmdclass={"build_ext": BuildExtension},
    options={"build": {"build_base": f"build/{variant.name}"}},  # So that no variant picks up another's files.
)
