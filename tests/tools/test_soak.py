from tools.bench import soak


def test_every_experiment_runs(swiftshader, monkeypatch):
    monkeypatch.setattr(soak, "CHANNELS", 1)
    for experiment in (soak.calls, soak.cycles):
        held = experiment(swiftshader, 5)
        assert len(held) == 5 and min(held) > 10
    assert min(soak.network(swiftshader, batch=1, height=1, layers=2)) > 0


def test_a_leak_shows():
    kept = []
    held = soak.repeat(5, lambda _: kept.append(b"x" * 2**25))
    assert held[-1] - held[0] > 64
