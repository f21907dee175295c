// The agent of python_1.py on the official JavaScript SDK.
import { randomUUID } from "node:crypto";
import { once } from "node:events";
import { existsSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { promisify } from "node:util";
import { AgentCard, Message, Part, Task, TaskArtifactUpdateEvent, TaskStatusUpdateEvent } from "@a2a-js/sdk";
import { LegacyA2AService, legacyGrpcService } from "@a2a-js/sdk/compat/v0_3/server/grpc";
import { AgentEvent, DefaultRequestHandler, InMemoryTaskStore } from "@a2a-js/sdk/server";
import { UserBuilder, agentCardHandler, jsonRpcHandler, restHandler } from "@a2a-js/sdk/server/express";
import { A2AService, grpcService } from "@a2a-js/sdk/server/grpc";
import grpc from "@grpc/grpc-js";
import express from "express";

const buildMessage = (text) => ({ messageId: randomUUID(), role: "ROLE_AGENT", parts: [{ text }] });
const contexts = new Map();

function setStatus(bus, taskId, state, text) {
  const status = { state: `TASK_STATE_${state}`, message: text && buildMessage(text), timestamp: new Date().toISOString() };
  const update = { taskId, contextId: contexts.get(taskId), status };
  bus.publish(AgentEvent.statusUpdate(TaskStatusUpdateEvent.fromJSON(update)));
}

const executor = {
  async execute({ taskId, contextId, userMessage, task }, bus) {
    const parts = userMessage.parts.map(Part.toJSON);
    const text = parts.map((part) => part.text ?? "").join("");
    if (text === "direct") return bus.publish(AgentEvent.message(Message.fromJSON(buildMessage("no task needed"))));
    contexts.set(taskId, contextId);
    const newTask = { id: taskId, contextId, status: { state: "TASK_STATE_SUBMITTED" } };
    bus.publish(AgentEvent.task(task ?? Task.fromJSON(newTask)));
    setStatus(bus, taskId, "WORKING", "thinking");
    if (text === "ask") return setStatus(bus, taskId, "INPUT_REQUIRED", "Which colour?");
    if (text === "fail") return setStatus(bus, taskId, "FAILED", "It broke");
    const emitArtifact = (name, parts, append) => {
      const update = { taskId, contextId, append, artifact: { artifactId: name, name, parts } };
      bus.publish(AgentEvent.artifactUpdate(TaskArtifactUpdateEvent.fromJSON(update)));
    };
    const signalDirectory = text.startsWith("hold ") && text.slice(5);
    for (const [index, chunk] of (signalDirectory ? ["one ", "two ", "three"] : ["echo: ", text]).entries()) {
      while (signalDirectory && index && !existsSync(`${signalDirectory}/${index}`)) await sleep(10);
      emitArtifact("answer", [{ text: chunk }], index > 0);
    }
    const others = parts.filter((part) => part.text === undefined);
    if (others.length) emitArtifact("others", others, false);
    setStatus(bus, taskId, "COMPLETED");
  },
  async cancelTask(taskId, bus) {
    setStatus(bus, taskId, "CANCELED");
  },
};

const app = express();
const http = app.listen(0, "127.0.0.1");
await once(http, "listening");
const rpc = new grpc.Server();
const rpcPort = await promisify(rpc.bindAsync).call(rpc, "127.0.0.1:0", grpc.ServerCredentials.createInsecure());
const url = `http://127.0.0.1:${http.address().port}`;
const urls = { JSONRPC: `${url}/rpc`, "HTTP+JSON": `${url}/rest`, GRPC: `127.0.0.1:${rpcPort}` };
const card = {
  name: "Echo",
  description: "Public",
  version: "1",
  capabilities: { streaming: true },
  defaultInputModes: ["*/*"],
  defaultOutputModes: ["*/*"],
  supportedInterfaces: ["1.0", "0.3"].flatMap((protocolVersion) =>
    Object.entries(urls).map(([protocolBinding, url]) => ({ protocolBinding, url, protocolVersion })),
  ),
};
const requestHandler = new DefaultRequestHandler(AgentCard.fromJSON(card), new InMemoryTaskStore(), executor);
const options = { requestHandler, userBuilder: UserBuilder.noAuthentication, legacyCompat: { enabled: true } };
app.use("/.well-known/agent-card.json", agentCardHandler({ agentCardProvider: requestHandler }));
app.use("/rpc", jsonRpcHandler(options));
app.use("/rest", restHandler(options));
rpc.addService(A2AService, grpcService(options));
rpc.addService(LegacyA2AService, legacyGrpcService(options));
console.log(url);
