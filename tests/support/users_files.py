"""A folder of files that a script must not harm."""


def enter_folder_of_files(tmp_path, monkeypatch):
    """Fills `tmp_path` with files, folders and a link, makes it the current folder, and returns it."""
    monkeypatch.chdir(tmp_path)
    for name in ("a.pt", "b.csv", "my runs/c.pt", "e.txt", "old/g.pt", "run[1]/h.pt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("a month")
    (tmp_path / "unused").mkdir()
    (tmp_path / "d.tar").write_bytes(bytes(10240))
    (tmp_path / "empty").touch()
    (tmp_path / "f.db").touch()
    (tmp_path / "link").symlink_to("a.pt")
    return tmp_path
