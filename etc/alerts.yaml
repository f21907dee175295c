# Prometheus rules for a scrape job named scion-a2a-bridge. docs/monitoring.md describes the metrics.
groups:
  - name: scion-a2a-bridge
    rules:
      - alert: A2ABridgeDown
        expr: up{job="scion-a2a-bridge"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped"
          description: Read its log, and run `scion-a2a-bridge check`. A wrong scrape key looks the same.

      - alert: A2ABridgeDatabaseNotWritable
        expr: a2a_bridge_database_writable == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot write to its database, and rejects new tasks"
          description: The log gives the cause, such as a full disk. The bridge recovers by itself afterwards.

      - alert: A2ABridgeHubFailing
        expr: sum by (job, status) (rate(a2a_bridge_hub_errors_total{status=~"unreachable|5.."}[5m])) > 0.05
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "Calls to the Hub fail ({{ $labels.status }})"
          description: Run `scion-a2a-bridge check`, and read the Hub's log.

      - alert: A2ABridgeServerErrors
        expr: |
          sum by (job) (rate(a2a_bridge_requests_total{status=~"5..", method!="GET /readyz"}[5m]))
            / sum by (job) (rate(a2a_bridge_requests_total{method!~"GET /(readyz|healthz|metrics)"}[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of HTTP requests get a 5xx status
          description: The audit lines give each rejection's reason.

      - alert: A2ABridgeTasksFailing
        expr: |
          sum by (job) (increase(a2a_bridge_tasks_completed_total{state="failed"}[30m])) > 3
            and sum by (job) (rate(a2a_bridge_tasks_completed_total{state="failed"}[30m]))
              / sum by (job) (rate(a2a_bridge_tasks_completed_total[30m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 10% of tasks fail
          description: A failed task's status message gives the reason.

      - alert: A2ABridgeQueueBacklog
        expr: max by (job) (a2a_bridge_queue_depth) > 100
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} tasks are waiting for busy agents"
          description: An agent takes one task at a time. Look for a stuck one, or add agents.

      - alert: A2ABridgeWebhookBacklog
        expr: max by (job) (a2a_bridge_webhook_backlog) > 100
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} webhooks have undelivered events"
          description: The log names the hosts that fail.

      - alert: A2ABridgeWebhooksDropped
        expr: sum by (job) (increase(a2a_bridge_webhook_deliveries_total{outcome="dropped"}[15m])) > 0
        labels: {severity: info}
        annotations:
          summary: Webhook events were given up on
          description: The log names the hosts and tasks. See timeouts.push_retry_max and push.redelivery_window.

      - alert: A2ABridgeRepliesSlow
        expr: histogram_quantile(0.9, sum by (job, le) (rate(a2a_bridge_reply_delay_seconds_bucket[15m]))) > 5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Agents' replies take over 5 s to reach the bridge
          description: Look at a2a_bridge_plugin_link_up, and at whether the Hub's clock and the bridge's agree.

      - alert: A2ABridgePluginLinkFlapping
        expr: increase(a2a_bridge_plugin_link_drops_total[15m]) > 5
        labels: {severity: warning}
        annotations:
          summary: "The Hub's link to {{ $labels.instance }} keeps dropping"
          description: Tasks still finish, but settings saved in the Hub may not arrive.

      - alert: A2ABridgeReactorLag
        expr: histogram_quantile(0.99, rate(a2a_bridge_reactor_lag_seconds_bucket[5m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is short of CPU"
          description: Give it a core of its own, or add a replica.
