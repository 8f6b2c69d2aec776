// The run monitor: asks watch.py for a fresh look, and draws it.

function render({ model, el }) {
  const [runs, charts] = [h("div.runs"), h("div.charts")];
  const root = h("div.sslnb.watch", null, runs, h("div.status"), charts);
  const rows = [];
  let timer,
    isLive = true,
    isStalled = false;

  // A run's button outlives each redraw, so that a click cannot fall between two of them.
  function makeRow(number) {
    const stop = button(
      "Stop",
      () => {
        if (stop.textContent !== "Stop") send(model, { do: "stop", args: [number] });
        stop.textContent = stop.textContent === "Stop" ? "Save and stop?" : "Stop";
      },
      { onblur: () => (stop.textContent = "Stop") },
    );
    const [facts, notes] = [h("div.bar.grow"), h("div.notes")];
    runs.append(h("div.run", null, h("div.bar", null, facts, stop), notes));
    return { stop, facts, notes };
  }

  function drawRun({ name, colour, status, text, done, settings = [], notices = [], error }, number) {
    const { stop, facts, notes } = (rows[number] ??= makeRow(number));
    const ink = `background:${colour ?? "var(--line)"}`;
    fill(
      facts,
      h("i.dot", { style: ink }),
      h("b", null, name),
      h("span.state", { "data-state": status }, status),
      h("span.track", null, h("i", { style: `width:${100 * done}%;${ink}` })),
      h("span.quiet", null, text),
    );
    stop.hidden = status !== "running";
    const written = JSON.stringify([settings, notices, error]);
    if (written === notes.dataset.written) return; // leave text alone that is being selected
    notes.dataset.written = written;
    fill(
      notes,
      settings.map((each) => h("code", null, each)),
      notices.map((each) => h("div", null, each)),
      error && h("pre.error", null, error),
    );
  }

  const painters = {
    runs: (part) => part.forEach(drawRun),
    isLive: (part) => (isLive = part),
    isStalled: (part) => (isStalled = part),
    charts: (markup) => (charts.innerHTML = markup), // made of numbers and fixed titles only
  };
  const disconnect = connect(model, el, root, painters, () => {
    for (const { stop } of rows)
      Object.assign(stop, { disabled: isStalled, title: isStalled ? "The kernel is busy with a cell" : "" });
    if (isStalled) return; // the last question has yet to be answered
    clearTimeout(timer);
    timer = setTimeout(() => send(model, { do: "_quietly_refresh" }), isLive ? 1000 : 10000);
  });
  return () => (disconnect(), clearTimeout(timer), send(model, { do: "_quietly_leave" }));
}

export default { render };
