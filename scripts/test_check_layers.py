import pytest
from check_layers import check

SOUND = {
    "lib.rs": "mod low; mod left; mod right;\npub use right::Top;",
    "low.rs": "mod a; mod b;\npub use a::A;\npub use b::B;\n// use crate::right::Top;",
    "low/a.rs": "pub struct A;",
    "low/b.rs": "use super::A;\npub struct B;",
    "left.rs": "use crate::low::{self, A, B as Other};",
    "right.rs": "pub struct Top(crate::low::A);",
}


def problems(folder, changes, manifest=""):
    for name, text in (SOUND | changes).items():
        path = folder / "keelstore-one/src" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    (folder / "keelstore-one/Cargo.toml").write_text(f"[dependencies]\n{manifest}")
    return "\n".join(check(folder, "one < two", {"one": "low < {left, right}"}, set()))


def test_imports_that_point_down_pass(tmp_path):
    assert problems(tmp_path, {}) == ""


@pytest.mark.parametrize(
    "changes, expected",
    [
        ({"low/a.rs": "use crate::{left::X};\npub struct A;"}, "low imports left"),
        ({"low/a.rs": "pub struct A(crate::Top);"}, "low imports right"),
        ({"left.rs": "use super::right::Top;"}, "left imports right"),
        ({"low/a.rs": "use super::B;\npub struct A;"}, "one::low: a circle"),
        ({"left.rs": "use crate::DefinedInTheRoot;"}, "from the crate's root"),
        ({"extra.rs": ""}, "extra and the list of layers disagree"),
    ],
)
def test_other_imports_fail(tmp_path, changes, expected):
    assert expected in problems(tmp_path, changes)


def test_a_dependency_on_a_higher_crate_fails(tmp_path):
    assert "one depends on two" in problems(tmp_path, {}, "keelstore-two.workspace = true")
