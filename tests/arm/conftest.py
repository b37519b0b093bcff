import sys
from pathlib import Path

import emulation
import pytest

sys.path.append(str(Path(__file__).parents[1] / "export"))


@pytest.fixture(scope="session")
def phones(tmp_path_factory):
    phones = {cpu: emulation.Phone(cpu, tmp_path_factory.mktemp(cpu)) for cpu in emulation.CPUS}
    yield phones
    for phone in phones.values():
        phone.process.communicate()
