"""The API of plug-in rules, each feature against an equivalent in NumPy."""

import numpy as np
import pytest

import leafsolve
from leafsolve import InputError, Stepper
from leafsolve.solvers import SGD, SGDSolver, TensorSolver, average
from tests.helpers import assert_close, assert_same_bits, make_config
from tests.solvers import references
from tests.solvers.helpers import LR_FACTORS, assert_final_weights, make_problem, train_net


def assert_matches_numpy_rule(solver_type, rule, shapes=((5, 13), (70,), (1,), (6, 3, 2), (4,))):
    expected = references.run_numpy_rule(rule, 0, *make_problem(shapes), 0.01 * LR_FACTORS)
    assert_final_weights({"type": solver_type}, expected, shapes)


def compute_inverse_sqrt(matrix):
    values, vectors = np.linalg.eigh(matrix)
    return vectors * values**-0.5 @ vectors.T


def test_rule_inherits_and_overrides_stages():
    class Halved(SGDSolver):
        def normalize(self, gradient, update):
            return super().normalize(gradient, update) / 2

        def compute_update_value(self, gradient, update):
            return update.lr * gradient

    actual = train_net(Halved(clip_gradients=0.1, weight_decay=0.1))
    assert_close(actual, train_net(SGD(base_lr=0.005, clip_gradients=0.2, weight_decay=0.2)), 1e-12)


def test_tensor_reductions_scalars_and_branches():
    class Centered(SGDSolver):
        def compute_update_value(self, gradient, update):
            update.scalars.count += 1
            step = gradient - update.mean(gradient + 1) + update.sum(gradient) / update.scalars.count
            if update.t % 3 == 0:
                update.history.saved_step = step
            return update.lr * (np.where(update.t % 7, step, 0) + update.history.saved_step * (update.t // 10))

    def compute_step(w, g, lr, t, state, decay):
        step = g - (g + 1).mean() + g.sum() / t
        if t % 3 == 0:
            state["m"] = step
        return lr * (step * bool(t % 7) + state["m"] * (t // 10))

    assert_matches_numpy_rule("Centered", compute_step)


def test_global_reductions():
    class Total(SGDSolver):
        def compute_update_value(self, gradient, update):
            return update.total_mean(gradient + 1) + update.total_sum(update.weight)

    first, second = Stepper(Total(), [np.ones(3), np.ones((9, 9))]).update([np.full(3, 28.0), np.zeros((9, 9))])
    assert first == pytest.approx(86)
    assert second == pytest.approx(86)


def test_matrix_operations_and_host_function():
    class Shampoo(TensorSolver):
        def compute_tensor_value(self, gradient, update):
            history = update.history
            g = gradient.reshape(len(gradient), -1)
            update.declare(preconditioner=np.eye(len(g)))
            history.gram += g @ g.T
            history.norm = average(history.norm, np.linalg.norm(g), 0.9)
            step = history.preconditioner @ g / history.norm + history.row_max
            history.row_max = abs(g).max(axis=1, keepdims=True)
            if update.t % 4 == 0:
                history.preconditioner = update.on_host(compute_inverse_sqrt, history.gram + np.eye(len(g)))
            return update.lr * step.reshape(gradient.shape)

    def compute_step(w, g, lr, t, state, decay):
        g = g.reshape(len(g), -1)
        state["m"] = state["m"] + g @ g.T
        state["v"] = 0.9 * state["v"] + 0.1 * np.linalg.norm(g)
        step = state.get("preconditioner", np.eye(len(g))) @ g / state["v"] + state.get("row_max", 0)
        state["row_max"] = abs(g).max(axis=1, keepdims=True)
        if t % 4 == 0:
            state["preconditioner"] = compute_inverse_sqrt(state["m"] + np.eye(len(g)))
        return lr * step.reshape(w.shape)

    assert_matches_numpy_rule("Shampoo", compute_step)
    assert_same_bits(train_net(Shampoo(), step_count=9, resume_at=5), train_net(Shampoo(), step_count=9))


def test_transposed_history_and_stage_with_history():
    class Transposing(TensorSolver):
        def clip(self, gradient, update):
            update.history.sum += gradient
            return update.history.sum

        def compute_tensor_value(self, gradient, update):
            update.declare(m=np.zeros(gradient.shape))
            update.history.m = 0.5 * update.history.m.T + gradient
            return update.lr * update.history.m

    def compute_step(w, g, lr, t, state, decay):
        state["v"] = state["v"] + g
        state["m"] = 0.5 * np.transpose(state["m"]) + state["v"]
        return lr * state["m"]

    assert_matches_numpy_rule("Transposing", compute_step, [(19, 19), (3,)])


def test_evaluated_weights_are_validated_and_saved():
    class Polyak(SGD):
        def compute_update_value(self, gradient, update):
            step = update.lr * gradient
            update.evaluated = average(update.evaluated, update.weight - step, 1 - 1 / update.t)
            return step

    def train_run(solver_type, max_iter):
        config = make_config(train={"max_iter": max_iter}) | {"solver": {"type": solver_type, "base_lr": 0.5}}
        return leafsolve.train(config)

    run = train_run("Polyak", 3)
    iterates = [train_run("SGD", max_iter).model.weights() for max_iter in (1, 2, 3)]
    expected = {name: sum(weights[name] for weights in iterates) / 3 for name in iterates[0]}
    assert_close(leafsolve.load(run.folder / "model.safetensors").weights(), expected, 1e-5)
    assert_close(run.model.weights(), expected, 1e-5)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda g, update: g @ g, r"test_plugin_api.py:\d+: .*\(9, 7\) and \(9, 7\) cannot be multiplied"),
        (lambda g, update: g if g.sum() else 0, "neither true nor false"),
        (lambda g, update: update.on_host(np.sum, g), r"got shapes \[\(\)\]"),
        (lambda g, update: sum(g for k in range(9) if update.t % (k + 2)), "over 32 combinations"),
    ],
)
def test_invalid_tensor_rule_is_reported(rule, message):
    class Invalid(TensorSolver):
        def compute_tensor_value(self, gradient, update):
            return rule(gradient, update)

    with pytest.raises(InputError, match=message):
        train_net(Invalid())


def test_misspelled_history_is_rejected():
    class Misspelled(SGDSolver):
        def compute_update_value(self, gradient, update):
            update.history.total = update.history.totl + gradient
            return update.history.total

    with pytest.raises(InputError, match=r"history.totl is read but never assigned"):
        train_net(Misspelled())


def test_traced_value_on_self_is_rejected():
    class Leaking(SGDSolver):
        def compute_update_value(self, gradient, update):
            self.total = getattr(self, "total", 0) + gradient
            return self.total

    with pytest.raises(InputError, match=r"update.history, not on self"):
        train_net(Leaking())
