from tvlt_fast.data.demo import write_demo


def test_the_demo_has_the_same_bytes_each_time(tmp_path):
    def written(name):
        write_demo(tmp_path / name, 12)
        return {path.name: path.read_bytes() for path in (tmp_path / name).iterdir()}

    assert written("first") == written("second")
