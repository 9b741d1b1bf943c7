from sparkdl_sync.dataset.writing.class_warnings import warn_of_combinations


def test_a_class_is_named_only_if_all_its_words_are_classes(capsys):
    warn_of_combinations(["cat", "dog", "cat dog", "dog;cat", "hot dog"])
    assert "each of 'cat dog', 'dog;cat' is one class" in capsys.readouterr().err
