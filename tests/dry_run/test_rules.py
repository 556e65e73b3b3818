"""What a dry run reports, where, and in which words."""

import pytest

CLASSES = """
class Step(TensorClass):
    obs: Float[Tensor, "*batch obs"]
    ids: Int[Tensor, "*batch seq"]
    mask: Bool[Tensor, "*batch seq"]
    bonus: Float[Tensor, "*batch"] | None = None
class Image(TensorClass):
    pixels: Float[Tensor, "*batch c h w"]
F = lambda shape: Float[Tensor, shape]
"""


@pytest.mark.parametrize(
    "parameters, result, body, code, words",
    [
        ("v: F('b 1'), r: F('b')", "Tensor", "(v - r).mean()", "broadcast",
         "`[b, 1]` minus `[b]` broadcasts to `[b, b]`; squeeze the first or unsqueeze the second"),
        ("v: F('b'), r: F('b')", "Tensor", "(v * r.unsqueeze(1)).sum()", "broadcast",
         "unsqueeze the first or squeeze the second"),
        ("v: F('b t'), r: F('b t')", "Tensor", "v.view(-1, 1) / r.flatten()", "broadcast",
         "`[b*t, 1]` over `[b*t]`"),
        ("v: F('b 1'), r: F('b')", "Tensor", "torch.distributions.Normal(v, 1).log_prob(r)",
         "broadcast", "to `[b, b]`"),
        ("v: F('b 1'), m: Bool[Tensor, 'b']", "Tensor", "torch.where(m, v, 0)", "broadcast",
         "`where` broadcasts"),
        ("q: F('b a'), i: Int[Tensor, 'b']", "Tensor", "q.gather(1, i[:, None]) > q.mean(1)",
         "broadcast", "`[b, 1]` > `[b]`"),
        ("q: F('b a')", "Tensor", "q.mean(1)[:, None] / q.std(1)", "broadcast", "to `[b, b]`"),
        ("x: F('b t 4'), m: Bool[Tensor, 't b'] | None = None", "object",
         "nn.MultiheadAttention(4, 2, batch_first=True)(x, x, x, m)", "shape",
         "multi_head_attention_forward"),
        ("s: Shaped[Step, 'b t']", "Step", "s.reshape(*s.shape[::-1])", "reshape", "transpose"),
        ("x: F('b t 2*d')", "Tensor", "x.view(len(x), 2, x.shape[1], -1)", "reshape",
         "from `[b, t, 2*d]` to `[b, 2, t, d]`"),
        ("x: F('b t'), y: F('t b')", "Tensor", "x.flatten() * y.flatten()", "reshape",
         "flattened from `[b, t]` and `[t, b]`"),
        ("s: Step", "Tensor", "s.ids[:, 1:].bfloat16()", "lossy-cast", "above 256"),
        ("s: Step", "Tensor", "s.to(torch.float16).obs", "lossy-cast", "`ids`"),
        ("s: Step", "Tensor", "torch.cat([s.obs.half(), s.ids], 1)", "lossy-cast", "`ids`"),
        ("s: Step", "Tensor", "torch.zeros_like(s.ids[:, 0]).copy_(s.obs[:, 0])", "lossy-cast",
         "lose their fractions"),
        ("x: F('b t')", "F('b')", "x.sum(0)", "shape", "has shape `[t]`, but is annotated `[b]`"),
        ("x: F('*b d')", "F('*b')", "x.sum(1)", "shape", "where `*b` is"),
        ("x: F('b t')", "tuple[F('b'), list[dict[str, F('t')]]]", "x[:, 0], [{'k': x[:, 0]}]",
         "shape", "`result[1][0]['k']` has shape `[b]`"),
        ("x: F('b t')", "tuple[F('k'), F('k')]", "x[0], x[:, 0]", "shape", "has `t` for `k`"),
        ("x: F('b t')", "tuple[F('2*k'), F('k')]", "x[0], x[0]", "shape", "annotated `[2*k]`"),
        ("x: F('b t')", "tuple[Tensor, Tensor]", "x, x, x", "type", "3 items, but needs 2"),
        ("x: F('b t')", "float", "x.mean()", "type", "call item()"),
        ("x: F('b t')", "Tensor", "None", "type", "the result is None"),
        ("x: F('b t')", "Int[Tensor, 'b t']", "x.long() / 2", "dtype", "divide with //"),
        ("x: F('b t')", "Tensor", "x[x]", "dtype", "torch.float32"),
        ("x: F('b t d')", "Tensor", "x @ x", "shape", "multiplies `d` with `t`"),
        ("s: Shaped[Step, 'b t']", "Shaped[Step, 'b']", "s[0]", "shape", "batch size `[t]`"),
        ("s: Step", "Step", "s.exclude('obs')", "field", "`result.obs` is not set"),
        ("s: Step", "Step", "s.replace(ids=s.ids[:, 1:])", "shape", "must change together"),
        ("i: Image", "Image", "i.replace(pixels=i.pixels.movedim(1, -1))", "shape", "wrong order"),
        ("s: Step", "Tensor", "s.bonus.sum()", "exception", "with optional values unset"),
        ("x: F('b t'), m: F('b') | None = None", "Tensor", "x if m is None else x * m", "shape",
         "keepdim=True"),
        ("x: F('b t')", "F('b n')", "x.view(32, -1)", "shape", "has shape `[32, "),
        ("x: F('b t')", "list", "[x[i] for i in range(x.shape[1])]", "shape", "out of bounds"),
        ("x: Tensor", "Tensor", "x.permute(2, 0, 1)", "shape", "`x` states no shape"),
        ("x: F('b')", "object", "TensorDictModule(nn.Identity(), ['y'], ['z'])(TensorDict(x=x))",
         "wiring", "reads 'y', which nothing has written"),
        ("x: F('b')", "TensorDict",
         "TensorDictModule(lambda x, m=None: x, ['x', 'maks'], ['z'])(TensorDict(x=x, mask=x))",
         "wiring", "Did you mean 'mask'?"),
        ("x: F('b')", "Tensor", "TensorDict(x=x)['y']", "wiring", "key 'y' not found"),
    ],
)  # fmt: skip
def test_a_mistake_is_reported_once_at_its_line(found, parameters, result, body, code, words):
    source = f"{CLASSES}@dry_run\ndef f({parameters}) -> {result}:\n    return {body}\n"
    (finding,) = found(source)
    assert (finding.code, finding.line) == (code, source.count("\n") - 1), finding
    assert words in finding.message


def test_the_deepest_line_of_the_user_is_reported(found):
    (finding,) = found("""
        def helper(x):
            return nn.Linear(4, 2)(x)
        @dry_run
        def f(x: Float[Tensor, "b d"]):
            return helper(x)
    """)
    assert finding.line == 2 and "in the dry run of `f`" in finding.message


def test_a_wrong_result_is_reported_at_the_return_that_gave_it(found):
    (finding,) = found("""
        @dry_run
        def f(x: Float[Tensor, "b d"], flip: bool) -> Float[Tensor, "b d"]:
            y = x.T
            if not flip:
                return y
            return x
    """)
    assert finding.line == 5


def test_the_mistake_behind_a_size_that_is_too_small_is_the_one_reported(found):
    (finding,) = found("""
        @dry_run
        def f(x: Float[Tensor, "b c h w"]) -> Float[Tensor, "b c"]:
            pooled = nn.functional.max_pool2d(x, 20)
            return pooled.mean((0, 2, 3))
    """)
    assert finding.line == 4 and "`[c]`" in finding.message


def test_a_silent_mistake_and_a_loud_one_are_both_reported(found):
    findings = found("""
        @dry_run
        def f(v: Float[Tensor, "b 1"], r: Float[Tensor, "b"]):
            error = v - r
            return error.nope
    """)
    assert [finding[1:3] for finding in findings] == [(3, "broadcast"), (4, "exception")]


def test_sizes_that_are_equal_by_chance_draw_no_report(found):
    assert not found("""
        @dry_run
        def f(x: Float[Tensor, "b"], y: Float[Tensor, "t"]):
            return x[:, None] * y[2:]
        @dry_run(h=8, w=8)
        def g(x: Float[Tensor, "h 1"], y: Float[Tensor, "w"]):
            return x * y
    """)


@pytest.mark.parametrize(
    "comment, left",
    [
        ("# tensordict: ignore[broadcast]", 0),
        ("# noqa  # tensordict: ignore[shape, broadcast]  All pairs.", 0),
        ("# tensordict: ignore", 0),
        ("# tensordict: ignore[reshape]", 1),
        (", '# tensordict: ignore'", 1),
    ],
)
def test_ignore_comments(found, comment, left):
    findings = found(f"""
        @dry_run
        def f(v: Float[Tensor, "b 1"], r: Float[Tensor, "b"]):
            pairs = (
                v - r
            )  {comment}
            return v + r
    """)
    assert [finding.line for finding in findings] == [4] * left + [6]


def test_keywords_give_sizes_and_values(found):
    assert not found("""
        @dry_run(d=12, act=torch.relu, dim=-1, name="x")
        @dry_run(d=4, act=torch.tanh, dim=1, name="x")
        def f(x: Float[Tensor, "b d"], act, dim: int, name: str) -> Float[Tensor, "b"]:
            assert x.shape[1] in (4, 12) and name == "x"
            return act(x).sum(dim)
        @dry_run(d=6)
        class Net(nn.Module):
            def __init__(self, d: int) -> None:
                super().__init__()
                assert d == 6
            @dry_run
            def encode(self, x: Float[Tensor, "b d"]) -> Float[Tensor, "b 6"]:
                return x
        @dry_run(x=torch.zeros(2, 9))
        def given(x: Float[Tensor, "b d"], y: Float[Tensor, "d"]) -> Float[Tensor, "b"]:
            return x @ y
    """)


@pytest.mark.parametrize(
    "mark, parameters, words",
    [
        ("", "x", "cannot build `x`: it has no annotation"),
        ("", "model: nn.Module", "@dry_run(model=...)"),
        ("", "data: TensorDict", "TensorDict declares no fields"),
        ("", "x: 'Missing'", "name 'Missing' is not defined"),
        ("(head=2)", "heads: int", "Did you mean 'heads'?"),
    ],
)
def test_an_argument_that_cannot_be_built(found, mark, parameters, words):
    (finding,) = found(f"@dry_run{mark}\ndef f({parameters}): ...")
    assert (finding.code, finding.line) == ("argument", 2) and words in finding.message


def test_a_constructor_that_names_a_dimension_differently_gets_advice(found):
    (finding,) = found("""
        @dry_run
        class Net(nn.Module):
            def __init__(self, d_model: int) -> None:
                super().__init__()
                self.layer = nn.Linear(d_model, 2)
            def forward(self, x: Float[Tensor, "b dim"]):
                return self.layer(x)
    """)
    assert "if `dim` is `d_model`, give both one name" in finding.message
