// Runs the scenario with the official JavaScript SDK 1.x. Its arguments are those of `client_1.py`.
import assert from "node:assert";
import { setTimeout } from "node:timers/promises";
import * as a2a from "@a2a-js/sdk";
import * as sdk from "@a2a-js/sdk/client";
import { GrpcTransportFactory } from "@a2a-js/sdk/client/grpc";

const [url, key, binding, version, text] = process.argv.slice(-5);
const authOptions = { serviceParameters: { "x-api-key": key } };
console.debug = () => {}; // the SDK logs each signature that it cannot verify

const getStateName = ({ state }) => a2a.TaskState[state].replace("TASK_STATE_", "").toLowerCase().replace("_", "-");
const summarizeEvent = ({ payload: { value } }) => value.artifact?.parts[0].content.value ?? getStateName(value.status);
const buildRequest = (text, { parts = [], taskId, ...configuration } = {}) =>
  a2a.SendMessageRequest.fromJSON({
    message: { messageId: crypto.randomUUID(), role: "ROLE_USER", taskId, parts: [{ text }, ...parts] },
    configuration,
  });
async function summarizeEvents(events) {
  const all = [];
  for await (const event of events) all.push(summarizeEvent(event));
  return all;
}

const fetchImpl = (address, init) => fetch(address, { ...init, headers: { ...init?.headers, "x-api-key": key } });
const card = await new sdk.DefaultAgentCardResolver({ fetchImpl }).resolve(url);
await a2a.verifyAgentCardSignature(async (kid, jku) =>
  (await (await fetch(jku)).json()).keys.find((each) => each.kid === kid),
)(card);
card.supportedInterfaces = card.supportedInterfaces.filter(
  (each) => each.protocolBinding === binding && each.protocolVersion.startsWith(version),
);
const transports = [sdk.JsonRpcTransportFactory, sdk.RestTransportFactory, GrpcTransportFactory].map(
  (Factory) => new Factory({ legacyCompat: { enabled: true } }),
);
const client = await new sdk.ClientFactory({ transports }).createFromAgentCard(card);
assert(client.protocolVersion.startsWith(version));

const report = {};
const parts = [{ data: { n: "one" } }, { url: "https://example.com/a" }, { raw: "/wD+" }];
const done = await client.sendMessage(buildRequest(text, { parts }), authOptions);
const fetchedTask = await client.getTask({ id: done.id }, authOptions);
const contents = fetchedTask.artifacts[0].parts.map((part) => part.content.value);
assert.equal(Buffer.from(contents.pop()).toString("base64"), "/wD+");
report.answer = [getStateName(done.status), ...contents];
report.stream = await summarizeEvents(client.sendMessageStream(buildRequest(text), authOptions));
const interruptedTask = await client.sendMessage(buildRequest("ask"), authOptions);
const resumedTask = await client.sendMessage(buildRequest("this", { taskId: interruptedTask.id }), authOptions);
report.question = [getStateName(interruptedTask.status), getStateName(resumedTask.status)];

const { id } = await client.sendMessage(buildRequest("hold", { returnImmediately: true }), authOptions);
const hook = a2a.TaskPushNotificationConfig.fromJSON({ taskId: id, id: "hook", url: "http://127.0.0.1:1/hook" });
await client.createTaskPushNotificationConfig(hook, authOptions);
report.webhook = (await client.getTaskPushNotificationConfig({ taskId: id, id: "hook" }, authOptions)).url;
await client.deleteTaskPushNotificationConfig({ taskId: id, id: "hook" }, authOptions);
const listing = a2a.ListTaskPushNotificationConfigsRequest.fromJSON({ taskId: id });
assert.deepEqual((await client.listTaskPushNotificationConfig(listing, authOptions)).configs, []);

const events = client.resubscribeTask({ id }, authOptions);
await events.next();
await setTimeout(100); // long enough for several keep-alives
const canceled = await client.cancelTask({ id }, authOptions);
report.cancel = [getStateName(canceled.status), (await summarizeEvents(events)).at(-1)];
report.missing = await client.getTask({ id: "missing" }, authOptions).catch((error) => `${error.name} ${error.message}`);
if (version === "1.0") {
  const page = await client.listTasks(a2a.ListTasksRequest.fromJSON({ contextId: fetchedTask.contextId }), authOptions);
  assert.deepEqual(page.tasks.map((task) => task.id), [fetchedTask.id]);
}
report.extensions = (await client.getAgentCard(authOptions)).capabilities.extensions.map((each) => each.uri);
console.log(JSON.stringify(report));
process.exit(0);
