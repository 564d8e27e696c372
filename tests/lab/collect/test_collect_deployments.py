from tests.lab.collect.rig import error


def test_calls_are_spread_over_deployments_and_a_failed_one_moves_on(rig):
    rig.configure(cheap={"deployments": [{"model": "twin"}, {"model": "down"}]})
    rig.reply = lambda body: error(500) if body["model"] == "down" else "4"
    rig.write_sums(6)
    assert rig.scores()["cheap"] == [1] * 6
    asked = [body["model"] for body in rig.calls]
    assert [asked.count(model) for model in ("cheap", "twin", "down")] == [4, 2, 2]
