"""A model as the judge of answers, for `score: judge` in a task or in a source's `check`.

`prompt.py` writes the question about an answer, `local.py` or `hosted.py` has the judge weigh the options, and
`judging.py` sees to it that no question is asked twice.
"""
