import pytest

from homebody.author import scaffold


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A new app, with the working and configuration folders kept under tmp_path."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("HOME", str(tmp_path / "config"))
    scaffold.create(tmp_path / "shop")
    edit(tmp_path / "shop" / "app.toml", "fallback =", "seconds = 10\nfallback =")
    return tmp_path / "shop"


def edit(path, old, new):
    text = path.read_text("utf-8")
    assert old in text
    path.write_text(text.replace(old, new, 1), "utf-8")


@pytest.fixture(name="edit")
def edit_fixture():
    return edit
