// Runs the scenario with the official JavaScript SDK 0.3, which verifies no signatures.
import { setTimeout } from "node:timers/promises";
import * as sdk from "sdk-0-3/client";
import { GrpcTransportFactory } from "sdk-0-3/client/grpc";

const [url, key, binding, , text] = process.argv.slice(-5);
const authOptions = { serviceParameters: { "x-api-key": key } };

const buildRequest = (text, { parts = [], taskId, ...configuration } = {}) => ({
  message: {
    kind: "message",
    messageId: crypto.randomUUID(),
    role: "user",
    taskId,
    parts: [{ kind: "text", text }, ...parts],
  },
  configuration,
});
async function summarizeEvents(events) {
  const all = [];
  for await (const event of events) all.push(event.artifact?.parts[0].text ?? event.status.state);
  return all;
}

const fetchImpl = (address, init) => fetch(address, { ...init, headers: { ...init?.headers, "x-api-key": key } });
const Factory = { JSONRPC: sdk.JsonRpcTransportFactory, "HTTP+JSON": sdk.RestTransportFactory, GRPC: GrpcTransportFactory };
const client = await new sdk.ClientFactory({
  transports: [new Factory[binding]()],
  cardResolver: new sdk.DefaultAgentCardResolver({ fetchImpl }),
}).createFromUrl(url);

const report = {};
const files = [{ uri: "https://example.com/a" }, { bytes: "/wD+" }].map((file) => ({ kind: "file", file }));
const parts = [{ kind: "data", data: { n: "one" } }, ...files];
const done = await client.sendMessage(buildRequest(text, { parts }), authOptions);
const [first, second, third] = (await client.getTask({ id: done.id }, authOptions)).artifacts[0].parts;
report.answer = [done.status.state, first.text, second.data, third.file.uri];
report.stream = await summarizeEvents(client.sendMessageStream(buildRequest(text), authOptions));
const interruptedTask = await client.sendMessage(buildRequest("ask"), authOptions);
const resumedTask = await client.sendMessage(buildRequest("this", { taskId: interruptedTask.id }), authOptions);
report.question = [interruptedTask.status.state, resumedTask.status.state];

const { id } = await client.sendMessage(buildRequest("hold", { blocking: false }), authOptions);
const pushNotificationConfig = { id: "hook", url: "http://127.0.0.1:1/hook" };
await client.setTaskPushNotificationConfig({ taskId: id, pushNotificationConfig }, authOptions);
const webhookIds = { id, pushNotificationConfigId: "hook" };
report.webhook = (await client.getTaskPushNotificationConfig(webhookIds, authOptions)).pushNotificationConfig.url;
await client.deleteTaskPushNotificationConfig(webhookIds, authOptions);

const events = client.resubscribeTask({ id }, authOptions);
await events.next();
await setTimeout(100); // long enough for several keep-alives
const canceled = await client.cancelTask({ id }, authOptions);
report.cancel = [canceled.status.state, (await summarizeEvents(events)).at(-1)];
report.missing = await client.getTask({ id: "missing" }, authOptions).catch((error) => `${error.name} ${error.message}`);
report.extensions = (await client.getAgentCard(authOptions)).capabilities.extensions.map((each) => each.uri);
console.log(JSON.stringify(report));
process.exit(0);
