"""A mock of the files and libraries from which deep_ep learns what NICs a machine has."""

from unittest import mock

from deep_ep._bootstrap.nvshmem import nics


class Machine:
    """It starts with nothing, and stands in for the real machine inside a `with` block."""

    def __init__(self, root):
        self.root, self.libraries = root, set()
        self._patch = mock.patch.multiple(nics, ROOT=root, library_loads=self.libraries.__contains__)

    def __enter__(self):
        self._patch.start()
        return self

    def __exit__(self, *exception):
        self._patch.stop()

    def add_file(self, name, text=""):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(text)

    def add_nic(self, name, driver, state="4: ACTIVE"):
        self.add_file(f"sys/class/infiniband/{name}/ports/1/state", f"{state}\n")
        (device := self.root / f"sys/class/infiniband/{name}/device").mkdir()
        (device / "driver").symlink_to(f"../../../../bus/pci/drivers/{driver}")

    def with_verbs(self, name, driver):
        """Adds an active NIC, and all that libibverbs needs."""
        self.add_nic(name, driver)
        self.add_file("dev/infiniband/uverbs0")
        self.libraries.add("libibverbs.so.1")
        return self

    def with_connectx(self, name="mlx5_0"):
        self.libraries.add("libmlx5.so.1")
        return self.with_verbs(name, "mlx5_core")
