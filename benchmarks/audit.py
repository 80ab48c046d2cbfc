"""Counting writes in the API server's audit log."""

import json
from collections import Counter

_POLICY = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "omitStages": ["RequestReceived"],
    "rules": [
        {"level": "None", "resources": [{"group": "coordination.k8s.io"}]},
        {"level": "Metadata", "verbs": ["create", "update", "patch", "delete"]},
    ],
}


class Audit:
    """Writes by who made them, leases aside, failed ones included. Start the API server with `flags`."""

    def __init__(self, folder):
        policy, log = folder / "policy.json", folder / "audit.log"
        policy.write_text(json.dumps(_POLICY))
        log.touch()
        self.flags = [f"--audit-policy-file={policy}", f"--audit-log-path={log}", "--audit-log-maxsize=2000"]
        self._file = log.open()

    def by_account(self):
        """Since the last call of either method, by the last part of each user's name."""
        return Counter(json.loads(line)["user"]["username"].rpartition(":")[2] for line in self._file.readlines())

    def since_last(self):
        accounts = self.by_account().elements()
        return Counter("ours" if account.startswith("gpu-fabric-") else "others" for account in accounts)
