// Hands a range to Perfetto's page. The trace goes from tab to tab, and is not uploaded.

const PERFETTO = "https://ui.perfetto.dev";
const PING_MS = 100;
const PATIENCE_MS = 60_000;

/** @param {Window} tab @returns {Promise<void>} */
function untilListening(tab) {
  const started = performance.now();
  return new Promise((resolve, reject) => {
    const listening = new AbortController();
    const pinging = setInterval(() => {
      if (tab.closed || performance.now() - started > PATIENCE_MS) {
        listening.abort();
        reject(
          new Error("Perfetto's page did not load. Without the internet, use `marey export`."),
        );
      } else {
        tab.postMessage("PING", "*");
      }
    }, PING_MS);
    listening.signal.addEventListener("abort", () => clearInterval(pinging));
    const onMessage = (/** @type {MessageEvent} */ { source, origin, data }) => {
      if (source !== tab || origin !== PERFETTO || data !== "PONG") return;
      listening.abort();
      resolve();
    };
    addEventListener("message", onMessage, { signal: listening.signal });
  });
}

/** Browsers allow the new tab only during a click. @param {() => Promise<ArrayBuffer>} fetchTrace @param {string} title */
export async function openInPerfetto(fetchTrace, title) {
  const tab = window.open(PERFETTO);
  if (!tab) throw new Error("the browser blocked the new tab. Allow pop-ups for this page.");
  const trace = fetchTrace().catch((error) => {
    tab.close();
    throw error;
  });
  const [buffer] = await Promise.all([trace, untilListening(tab)]);
  tab.postMessage({ perfetto: { buffer, title } }, PERFETTO, [buffer]);
}
