import os
import stat
import subprocess
import sys

import pytest

import mlejax as mle

SCRIPT = """
import sys
import jax, numpy as np, mlejax as mle

mle.cache_compilations(sys.argv[1])
events = []
jax.monitoring.register_event_listener(lambda name, **details: events.append(name))
fit = mle.model(mu=0.0)(lambda mu, y: -0.5 * (y - mu) ** 2).fit(y=np.arange(5.0))
print(fit.params["mu"], *(sum(name.endswith(e) for name in events) for e in ("_misses", "_hits")))
"""


def test_a_first_fit_compiles_once_and_a_second_run_reads_that_from_a_private_folder(tmp_path):
    folder = tmp_path / "cache"
    command = [sys.executable, "-c", SCRIPT, str(folder)]

    runs = [subprocess.run(command, capture_output=True, text=True, check=True) for _ in range(2)]

    assert [run.stdout.split() for run in runs] == [["2.0", "1", "0"], ["2.0", "0", "1"]]
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700


@pytest.mark.skipif(os.name != "posix", reason="permissions are checked on POSIX only")
def test_a_folder_that_others_can_write_to_is_refused(tmp_path):
    tmp_path.chmod(0o777)

    with pytest.raises(mle.InputError, match="chmod 700"):
        mle.cache_compilations(tmp_path)
