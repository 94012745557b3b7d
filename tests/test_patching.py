"""What older releases of torch need of `patching`, and the one in CI does not."""

from types import SimpleNamespace

from dbgext.agent import patching


def test_a_surrounded_class_stays_a_class():
    class Debugger:
        def __init__(self, prompt):
            self.prompt = prompt

    module, stand_ins = SimpleNamespace(Debugger=Debugger), ["ours"]
    patching.surround(module, "Debugger", lambda call, _arguments: stand_ins.pop() if stand_ins else call())

    class OfTheJob(module.Debugger):
        pass

    assert OfTheJob("own").prompt == "own"
    assert module.Debugger("first") == "ours"
    assert module.Debugger("second").prompt == "second"
