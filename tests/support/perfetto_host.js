// node perfetto_host.js UI_FOLDER REQUESTS REPLIES
// Answers a file of RPC requests with the trace processor that Perfetto's web UI ships.
const { readFileSync, writeFileSync } = require("node:fs");
const { basename, join } = require("node:path");

// Optimising the processor takes far longer than any import here, so it keeps its first, quick code.
require("node:v8").setFlagsFromString("--liftoff --no-wasm-tier-up --no-wasm-dynamic-tiering");

const [folder, requestsPath, repliesPath] = process.argv.slice(2);

class FileRequest {
  open(_, url) {
    this.response = Uint8Array.from(readFileSync(join(folder, basename(url)))).buffer;
  }
  send() {}
}

// The bundle was built for a web worker only, and refuses to start where it can see `process`.
const self = { location: { href: "file:///" } };
const overrides = { self, process: undefined, XMLHttpRequest: FileRequest };
globalThis.WorkerGlobalScope = class {};
const source = readFileSync(join(folder, "engine_bundle.js"), "utf8");
new Function(...Object.keys(overrides), source)(...Object.values(overrides));

// It finishes starting in a promise. After that, it replies before a request's call returns.
setTimeout(() => {
  const replies = [];
  const channel = { postMessage: (reply) => replies.push(reply) };
  self.onmessage({ data: channel });
  channel.onmessage({ data: readFileSync(requestsPath) });
  writeFileSync(repliesPath, Buffer.concat(replies));
});
