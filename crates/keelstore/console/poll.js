// Repeats a task. Runs never overlap, and none starts while the tab is hidden.

/** Runs `task` now, and `intervalMs` after each run, until `signal` aborts. */
export async function poll(task, intervalMs, signal) {
  while (!signal?.aborted) {
    if (document.hidden) {
      await new Promise((resolve) => {
        document.addEventListener("visibilitychange", resolve, { once: true });
      });
    } else {
      await task();
      await sleep(intervalMs);
    }
  }
}

export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
