"""The command that checks a device, at its smallest."""

import jax

from benchmarks import device


def test_the_device_command_passes_and_can_fail(capsys, monkeypatch):
    arguments = ["--size", "60", "--only", "gp_infer", "--dtypes", "float32"]
    assert device.main(arguments) == 0
    assert jax.devices()[0].device_kind in capsys.readouterr().out
    monkeypatch.setattr(device.exact_classifier(60), "log_evidence", -1.0)
    assert device.main(arguments) == 1
