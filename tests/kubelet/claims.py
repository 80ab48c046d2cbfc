"""Our DRA driver under the real kubelet."""

from tests.dra.contract import KEYS, Board
from tests.kubelet.installation import Installation


class ClaimsBoard(Installation, Board):
    def __init__(self, node):
        super().__init__(node)
        self.declare(**KEYS)
        self.add_templates()

    def create_pod(self, name, template, **options):
        self.node.create_pod(name, template=template, **options)

    def seen(self, name):
        report = self.node.report(name)
        return report and (report.files, report.nodes)

    def restart_kubelet(self):
        self.node.stop_kubelet()
        self.node.start_kubelet()

    def kill_agent(self):
        self.kill("agent")

    def start_agent(self):
        self.start("agent")
