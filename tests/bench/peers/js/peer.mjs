// The peer on the official JavaScript SDK: its database store on better-sqlite3, Express and node:http.
import { randomUUID, timingSafeEqual } from "node:crypto";
import { readFileSync } from "node:fs";
import http from "node:http";
import { createInterface } from "node:readline";
import { setImmediate as nextTurn } from "node:timers/promises";
import { AgentCard, Task, TaskArtifactUpdateEvent, TaskStatusUpdateEvent } from "@a2a-js/sdk";
import { AgentEvent, DefaultRequestHandler } from "@a2a-js/sdk/server";
import { DatabaseTaskStore } from "@a2a-js/sdk/server/database";
import { jsonRpcHandler } from "@a2a-js/sdk/server/express";
import Database from "better-sqlite3";
import express from "express";
import { Kysely, SqliteDialect } from "kysely";

const settings = JSON.parse(readFileSync(process.argv[2], "utf8"));
const TAG_LENGTH = "[a2a:12345678]".length;

// node:http costs much less CPU than fetch.
const agent = new http.Agent({ keepAlive: true });
const headers = { authorization: `Bearer ${settings.hub_token}`, "content-type": "application/json" };
const streams = new Map();
const replies = new Map();

function callHub(method, url, body) {
  return new Promise((resolve, reject) => {
    const answered = (response) =>
      response.statusCode === 200 ? resolve(response) : reject(new Error(`Hub: ${response.statusCode}`));
    http.request(url, { method, agent, headers }, answered).on("error", reject).end(body);
  });
}

async function readStream(url) {
  const input = await callHub("GET", `${url}/messages/stream`);
  createInterface({ input }).on("line", (line) => {
    if (!line.startsWith("data:")) return;
    const { sender, msg } = JSON.parse(line.slice(5));
    if (!sender.startsWith("agent:")) return;
    const tag = msg.slice(-TAG_LENGTH);
    replies.get(tag)?.(msg.slice(0, -TAG_LENGTH - 1));
    replies.delete(tag);
  });
}

async function fetchReply(slug, text) {
  const url = settings.agents[slug];
  if (!streams.has(slug)) streams.set(slug, readStream(url));
  await streams.get(slug);
  const tag = `[a2a:${randomUUID().slice(0, 8)}]`;
  const reply = new Promise((resolve) => replies.set(tag, resolve));
  const message = { ...settings.envelope, msg: `${text}\n\n${settings.instruction} ${tag}` };
  (await callHub("POST", `${url}/message`, JSON.stringify({ structured_message: message }))).resume();
  return reply;
}

let release;
const released = new Promise((resolve) => (release = resolve));

async function runScript(text, output) {
  const [word, count] = text.split(" ", 2);
  if (word === "release") release();
  if (word === "held") await released;
  if (word !== "chunks" && word !== "held") return output(`length ${text.length}`, false);
  for (let index = 0; index < Number(count); index++) {
    output(`chunk ${index} `, index > 0);
    await nextTurn();
  }
}

const statusOf = (state) => ({ state: `TASK_STATE_${state}`, timestamp: new Date().toISOString() });

const executor = {
  async execute({ taskId, contextId, userMessage, context }, bus) {
    const setStatus = (state) => {
      const update = { taskId, contextId, status: statusOf(state) };
      bus.publish(AgentEvent.statusUpdate(TaskStatusUpdateEvent.fromJSON(update)));
    };
    const output = (text, append) => {
      const update = { taskId, contextId, append, artifact: { artifactId: "answer", parts: [{ text }] } };
      bus.publish(AgentEvent.artifactUpdate(TaskArtifactUpdateEvent.fromJSON(update)));
    };
    const task = Task.fromJSON({ id: taskId, contextId, status: statusOf("SUBMITTED") });
    bus.publish(AgentEvent.task({ ...task, history: [userMessage] }));
    setStatus("WORKING");
    const text = userMessage.parts[0].content.value;
    const { slug } = context.user;
    if (slug === "scripted") await runScript(text, output);
    else output(await fetchReply(slug, text), false);
    setStatus("COMPLETED");
  },
};

const key = Buffer.from(settings.api_key);

function requireApiKey(request, response, next) {
  const offered = Buffer.from(request.header("x-api-key") ?? "");
  if (offered.length !== key.length || !timingSafeEqual(offered, key)) return response.sendStatus(401);
  request.user = { isAuthenticated: true, userName: "bench", slug: request.params.slug };
  next();
}

const database = new Database(settings.database);
database.pragma("journal_mode = WAL");
database.pragma(`synchronous = ${settings.synchronous}`);
const store = new DatabaseTaskStore(new Kysely({ dialect: new SqliteDialect({ database }) }));
const card = AgentCard.fromJSON({
  name: "Peer",
  capabilities: { streaming: true },
  supportedInterfaces: [{ protocolBinding: "JSONRPC", protocolVersion: "1.0" }],
});
const rpc = jsonRpcHandler({
  requestHandler: new DefaultRequestHandler(card, store, executor),
  userBuilder: async (request) => request.user,
});
express()
  .set("etag", false)
  .use("/projects/bench/agents/:slug/jsonrpc", requireApiKey, express.json({ limit: "16mb" }), rpc)
  .listen({ port: settings.port, host: "127.0.0.1", backlog: 2048 });
