// Relays JSON Lines between Claude Code and the Python child process, which makes all policy decisions.
// bridge/backends/claude/relay.py implements the Python side.

const PYTHONS = ["python3", "python"];
const INSTALL_TIMEOUT_MS = 600_000;
const MAX_PROMPT_PREFIX_LENGTH = 1000; // sufficient to identify the prompt's task
const MAX_STDERR_LENGTH = 1000;
const SHORT_WAIT_MS = 2000;
const MARKDOWN_SYNTAX = /[*_`~<[\\]/;
const CHILD_EXITED_MESSAGE = "The a2a plugin's Python process has exited.";

let mainTurn; // the child starts on first use, which may be in the middle of a turn
let python;
let isChildActive = false;
let isServing = false; // true from the child's first task. Until then the user's hooks never wait for the child
let sendBuffer = "";
let notifyWaiter = () => {};
let lastRequestId = 0;
const pendingRequests = new Map();
let instructionFiles = []; // the CLAUDE.md and memory files behind the `instructions` attachment
let inlinePrompt; // the last prompt that the child submitted
const taskIds = new Set(); // the agent ids and main turn ids that belong to a caller's task
const orphanIds = new Set(); // those of `taskIds` whose child has exited

// Dispatches a call from the child. Claude Code requires each API call to appear literally in the source.
function dispatchCall($, call, args) {
  switch (call) {
    case "prompt.submit":
      inlinePrompt = args.text;
      return $.prompt.submit(args);
    case "agent.spawn": return $.agent.spawn(args);
    case "agent.list": return $.agent.list();
    case "agent.stop": return $.tool.call({ tool: "TaskStop", task_id: args.agentId });
    case "session.send": return $.session.send(args);
    case "turn.abort": return $.turn.abort(args);
    case "ui.log": return logLines($, args.text);
    case "ui.toast": return $.ui.toast(args.text);
    case "ui.status": return $.ui.status(args.text || undefined);
  }
}

// A log row cannot contain a line break.
function logLines($, text) {
  for (const line of text.split("\n")) $.ui.log(line);
}

function writeMessage(message) {
  if (!isChildActive) return;
  const wellFormed = (_, value) => (typeof value === "string" ? value.toWellFormed() : value);
  sendBuffer += JSON.stringify(message, wellFormed) + "\n";
  notifyWaiter();
}

function sendRequest(event, args, signal) {
  if (!isChildActive) return Promise.resolve({ error: CHILD_EXITED_MESSAGE });
  const id = ++lastRequestId;
  return new Promise((resolve) => {
    pendingRequests.set(id, resolve);
    writeMessage({ id, event, args });
    const abort = () => {
      if (pendingRequests.has(id)) writeMessage({ event: "abort", args: { id } });
      resolve({ error: "Interrupted." });
    };
    if (signal?.aborted) abort();
    signal?.addEventListener("abort", abort);
  }).finally(() => pendingRequests.delete(id));
}

// Claude Code times out a hook after 10 s (40 s in some builds) with no API call in flight.
// After SHORT_WAIT_MS, keep a read pending on a process that never writes, until `pendingReply` settles.
async function awaitWithKeepalive($, pendingReply) {
  do {
    const reply = await Promise.race([pendingReply, $.clock.sleep(SHORT_WAIT_MS)]);
    if (reply) return reply;
  } while (!python);
  const { token } = await $.process.open({ argv: [python, "-I", "-c", "input()"] });
  $.process.read({ token }).catch(() => {});
  return pendingReply.finally(() => $.process.close({ token }).catch(() => {}));
}

function startChild(options) {
  if (isChildActive) return;
  isChildActive = true;
  writeMessage({ event: "hello", args: { options, turnId: mainTurn } });
}

function waitForNotification() {
  return new Promise((resolve) => (notifyWaiter = resolve));
}

// Returns the child's argv. On first use, the launcher installs the dependencies.
async function prepareChildCommand($, env) {
  for (const name of PYTHONS) {
    const probe = await $.process.run([name, "-I", "-c", ""]).catch(() => undefined);
    if (probe?.exitCode !== 0) continue;
    python = name;
    const argv = [python, "-I", `${$.plugin.root}/.claude-plugin/launch.py`];
    const statusTimer = $.clock.after(SHORT_WAIT_MS, () => $.ui.status("Installing Python packages, once"));
    const launcherResult = await $.process.run(argv, { env, timeoutMs: INSTALL_TIMEOUT_MS }).finally(() => {
      statusTimer.cancel();
      $.ui.status(undefined);
    });
    if (launcherResult.exitCode !== 0) throw new Error(launcherResult.stderr.trim());
    return JSON.parse(launcherResult.stdout);
  }
  throw new Error("The a2a plugin needs Python 3.15 or newer on PATH, and found no Python. Install it and try again.");
}

async function handleMessage($, { id, call, args, result, error }) {
  if (call === undefined) {
    pendingRequests.get(id)?.({ result, error });
    return;
  }
  isServing ||= !call.startsWith("ui.");
  try {
    writeMessage({ id, result: await dispatchCall($, call, args) });
  } catch (failure) {
    writeMessage({ id, error: String(failure.message ?? failure) });
  }
}

// Returns the last MAX_STDERR_LENGTH characters of the child's stderr.
async function readUntilExit($, token) {
  let partial = "";
  let stderr = "";
  for (let chunk; !(chunk = await $.process.read({ token })).exit; ) {
    if (chunk.stream === "stderr") {
      stderr = (stderr + chunk.text).slice(-MAX_STDERR_LENGTH);
      $.ui.log(chunk.text, { to: "debug" });
      continue;
    }
    const lines = chunk.text.split("\n");
    lines[0] = partial + lines[0];
    partial = lines.pop();
    for (const line of lines) void handleMessage($, JSON.parse(line));
  }
  return stderr;
}

// Returns the child's exit message. Sends are serialized, since Claude Code rejects a long queue of them.
async function runChild($) {
  const env = await $.process.hookEnv();
  const { token } = await $.process.open({ argv: await prepareChildCommand($, env), env });
  let exitOutput;
  readUntilExit($, token).catch(String).then((text) => ((exitOutput = text), notifyWaiter()));
  while (exitOutput === undefined) {
    const text = sendBuffer;
    sendBuffer = "";
    await (text ? $.process.send({ token, text }).catch(() => {}) : waitForNotification()); // the reader reports a lost child
  }
  $.ui.status(undefined);
  return `The plugin's Python process ended, and starts again on next use. ${exitOutput}`.trim();
}

// The child enforces the tool policy, so stop every task's turn and agents when it exits.
function stopOrphans($) {
  for (const id of taskIds) {
    orphanIds.add(id);
    const stopRequest = id === mainTurn ? $.turn.abort({ turnId: id }) : dispatchCall($, "agent.stop", { agentId: id });
    stopRequest.catch(() => {}); // it may have ended already
  }
  taskIds.clear();
}

async function getDirectories($) {
  return { root: await $.session.root(), cwd: await $.session.cwd() };
}

// Runs under session.start: calls made under a tool's hook are aborted when the user interrupts that tool.
async function superviseChild($) {
  for (;;) {
    while (!isChildActive) await waitForNotification();
    const error = await runChild($).catch((failure) => String(failure.message ?? failure));
    isChildActive = isServing = false;
    stopOrphans($);
    sendBuffer = "";
    if (pendingRequests.size === 0) logLines($, error);
    for (const resolve of pendingRequests.values()) resolve({ error });
  }
}

async function runCommand(options, command, args) {
  startChild(options);
  const { result, error } = await sendRequest("command.run", { command, args });
  return { text: error ?? result };
}

// The terminal renders a command's output as Markdown, which would drop the `*` of a permission rule.
function formatCodeBlock(text) {
  const fence = "`".repeat(Math.max(3, ...(text.match(/`+/g) ?? []).map((run) => run.length + 1)));
  return `\n${fence}\n${text}\n${fence}`;
}

export function register(on, options) {
  on("session.start", async ($, e, next) => {
    const { commands, tools } = JSON.parse(await $.fs.read(`${$.plugin.root}/.claude-plugin/surface.json`));
    for (const command of commands) await $.command.register(command);
    for (const tool of tools) await $.tool.register(tool);
    void superviseChild($);
    if (options.autoServe) void runCommand(options, "a2a-serve", "").then(({ text }) => logLines($, text));
    return next(e);
  });

  on("command.run", { command: ["a2a-serve", "a2a-stop"] }, async ($, e) => {
    const { text } = await awaitWithKeepalive($, runCommand(options, e.command, e.args));
    return { text: MARKDOWN_SYNTAX.test(text) ? formatCodeBlock(text) : text };
  });

  // At tool.run the permission check has been made. At tool.call it would be skipped.
  on("tool.run", { tool: /^mcp__a2a__(list_agents|card|send|get_task|cancel_task)$/ }, async ($, e, next) => {
    const { tool, tool_use_id, agentId, requestMeta, consent, ...input } = e;
    startChild(options);
    const { result, error } = await awaitWithKeepalive($, sendRequest("tool.run", { tool, input }, next.signal));
    return error === undefined ? { result } : { deny: error };
  });

  on("prompt.submit", async ($, e, next) => {
    const reply = isServing && (await sendRequest("prompt.submit", { turnId: e.turnId, origin: e.origin.kind }));
    return reply?.result ?? next(e);
  });

  on("tool.check", async ($, e, next) => {
    if (orphanIds.has(e.agentId ?? mainTurn)) return { decision: "deny", reason: CHILD_EXITED_MESSAGE };
    if (!isServing) return next(e);
    const args = { tool: e.tool, input: e.input, agentId: e.agentId, verdict: await next(e) };
    const { result, error } = await sendRequest("tool.check", { ...args, ...(await getDirectories($)) });
    return error === undefined ? (result ?? args.verdict) : { decision: "deny", reason: error };
  }).catch(($, e, next) => (isServing ? { decision: "deny", reason: "The a2a plugin did not answer." } : next(e)));

  on("prompt.context", async ($, e, next) => {
    const context = await next(e);
    instructionFiles = context.instructionFiles ?? [];
    return context;
  });

  on("prompt.attachment", async ($, e, next) => {
    if (orphanIds.has(e.agentId)) return { text: null };
    if (!isServing || e.agentId === undefined) return next(e);
    const files = e.type === "instructions" ? instructionFiles : [];
    const args = { ...e, instructionFiles: files, ...(await getDirectories($)) };
    const { result, error } = await sendRequest("prompt.attachment", args);
    if (error !== undefined) return { text: null };
    if (!result) return next(e);
    taskIds.add(e.agentId);
    return result.text === null ? result : next({ ...e, text: result.text });
  }).catch(($, e, next) => (isServing && e.agentId !== undefined ? { text: null } : next(e)));

  on("tool.run", { tool: "Agent" }, async ($, e, next) => {
    const toolResult = await next(e);
    const args = { agentId: e.agentId, status: toolResult.result?.status, launched: toolResult.result?.agentId };
    const reply = isServing && (await awaitWithKeepalive($, sendRequest("agent.launched", args, next.signal)));
    return reply?.result ? { ...toolResult, context: [...(toolResult.context ?? []), reply.result] } : toolResult;
  });

  on("agent.report", async ($, e, next) => {
    if (orphanIds.has(e.agentId)) return { consumed: CHILD_EXITED_MESSAGE };
    const reply = isServing && (await sendRequest("agent.report", e));
    return reply?.result ?? next(e);
  });

  on("turn.start", ($, e, next) => {
    if (e.agentId === undefined) mainTurn = e.turnId;
    if (e.agentId === undefined && inlinePrompt && e.text.includes(inlinePrompt.split("\n", 1)[0])) taskIds.add(e.turnId);
    writeMessage({ event: "turn.start", args: { ...e, text: e.text.slice(0, MAX_PROMPT_PREFIX_LENGTH) } });
    return next(e);
  });

  on("turn.step", async function* ($, e, next) {
    const stream = next(e);
    let hasStopEvent = false;
    for await (const chunk of stream) {
      if (chunk.kind === "text") writeMessage({ event: "turn.text", args: { turnId: e.turnId, text: chunk.text } });
      hasStopEvent ||= chunk.kind === "stop";
      yield chunk;
    }
    const response = await stream.result;
    const { answer: text, stopReason, toolUses } = response;
    const args = { turnId: e.turnId, text, stopReason, hasToolCalls: toolUses.length > 0, hasStopEvent };
    writeMessage({ event: "turn.response", args });
    return response;
  });

  on("turn.complete", ($, e, next) => {
    if (e.turnId === mainTurn) mainTurn = undefined;
    taskIds.delete(e.turnId);
    writeMessage({ event: "turn.complete", args: e });
    return next(e);
  });
}
