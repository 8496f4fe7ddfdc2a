class Runs:
    def __init__(self, journal):
        self.journal = journal

    def __iter__(self):
        return iter(())


class Run:
    pass
