"""The events by which a task reports that its worker failed."""


def raised(summary, rank=0):
    return {"kind": "raised", "from": rank, "summary": summary, "traceback": summary, "exit_code": None, "lost": False}


def exited(code, out_of_memory=False):
    return {"kind": "exited", "from": 1, "code": code, "tail": "", "out_of_memory": out_of_memory}
