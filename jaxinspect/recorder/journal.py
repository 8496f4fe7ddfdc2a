class Journal:
    def __init__(self, ledger, traces, caches):
        pass
