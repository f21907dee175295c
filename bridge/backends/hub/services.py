"""The collaborators that all turns of the Hub backend share."""

from dataclasses import dataclass

from twisted.internet.interfaces import IReactorTime

from bridge.backends.hub.api import HubApi
from bridge.backends.hub.context_loss import ContextLossDetector
from bridge.backends.hub.metrics import HubMetrics
from bridge.backends.hub.provisioning import Provisioner
from bridge.backends.hub.replies.subscriptions import SubscriptionRegistry
from bridge.backends.hub.resolver import AgentResolver
from bridge.backends.hub.users import Users
from bridge.config.live import LiveConfig
from bridge.scheduling.timer_queue import TimerQueue


@dataclass(frozen=True, slots=True)
class Services:
    clock: IReactorTime
    live: LiveConfig
    api: HubApi
    users: Users
    resolver: AgentResolver
    provisioner: Provisioner
    subscriptions: SubscriptionRegistry
    timer_queue: TimerQueue
    metrics: HubMetrics
    context_loss: ContextLossDetector
