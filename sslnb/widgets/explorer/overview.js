// The explorer's upper half: cards or the confusion matrix, beside the map. `scene` holds the latest of each part.

function overviewPanel(act, scene, map) {
  const [cardBar, cards, matrix, mapBar, legend] = ["bar", "cards", "matrix", "bar", "legend"].map((name) =>
    h(`div.${name}`),
  );
  const mapPanel = h("section.panel", null, mapBar, map.element, legend);
  let showsMatrix = true;

  function drawCard({ cluster, name, size, colour, tightness, mix, urls }, sort) {
    const [label, share] = mix[0] ?? [];
    const tight = tightness == null ? "" : `tightness ${tightness.toFixed(2)}`;
    const title = [name, images(size), tight, ...mix.map(([each, part]) => `${percent(part)} ${each}`)]
      .filter(Boolean)
      .join("\n");
    return h(
      "button.card",
      { "data-cluster": cluster, title, onclick: () => act("open", cluster) },
      h("span.line", null, dot(colour), h("b.grow", null, name), h("span.quiet", null, count(size))),
      h("span.strip", null, urls.map(picture)),
      label != null &&
        h(
          "span.mix",
          null,
          mix.map(([, part, ink]) => h("i", { style: `width:${100 * part}%;background:${ink}` })),
        ),
      h(
        "span.line.quiet",
        null,
        h("span.grow", null, label == null || sort === "tightness" ? tight : `${percent(share)} ${label}`),
      ),
    );
  }

  function drawOverview() {
    const { sorts, sort, ascending } = scene.cards,
      isMatrix = Boolean(scene.confusion) && showsMatrix;
    const tab = (text, value) =>
      button(text, () => ((showsMatrix = value), drawOverview()), { "aria-pressed": String(isMatrix === value) });
    refill(
      cardBar,
      scene.confusion
        ? h("span.joined", null, tab("Confusion", true), tab("Classes", false))
        : h("b", null, "Clusters"),
      h("span.grow"),
      isMatrix
        ? h("span.quiet", null, "true class down, predicted across")
        : [
            menu(
              "Sort by",
              sorts.map((by) => [by, `by ${by}`]),
              sort,
              (by) => act("_sort", by, ascending),
            ),
            button(ascending ? "↑" : "↓", () => act("_sort", sort, !ascending), { "aria-label": "Reverse the order" }),
            pager("clusters", scene.cards, (page) => act("_turn_cards", page)),
          ],
    );
    cards.hidden = isMatrix;
    matrix.hidden = !isMatrix;
  }

  function drawMatrix({ classes, names, counts, shares }) {
    const cell = (number, y, x) =>
      button(number ? count(number) : "", () => act("_open_cell", classes[y], classes[x]), {
        "data-cell": `${classes[y]},${classes[x]}`,
        disabled: !number,
        title: `${names[y]} predicted as ${names[x]}: ${images(number)}, ${percent(shares[y][x])}`,
        style: `background:rgba(${x === y ? "66,105,208" : "232,86,60"},${number ? 0.1 + 0.8 * Math.sqrt(shares[y][x]) : 0});${shares[y][x] > 0.5 ? "color:#fff" : ""}`,
      });
    matrix.style.gridTemplateColumns = `fit-content(110px) repeat(${names.length}, minmax(0, 1fr))`;
    matrix.style.setProperty("--classes", names.length);
    const rows = counts.map((row, y) => [
      h("span.true", { title: names[y] }, names[y]),
      row.map((number, x) => cell(number, y, x)),
    ]);
    fill(
      matrix,
      rows,
      h("span"),
      names.map((name) => h("span.predicted", { title: name }, name)),
    );
  }

  function drawMapBar({ by, options }) {
    const toggle = (text, isOn, change, title) =>
      button(text, () => (map.set(change), drawMapBar(scene.colouring)), { "aria-pressed": String(isOn), title });
    refill(
      mapBar,
      menu(
        "Colour by",
        options.map((each) => [each, `by ${each}`]),
        by,
        (chosen) => act("_colour", chosen),
      ),
      h("span.grow"),
      toggle("Images", map.withImages, { withImages: !map.withImages }, "Show thumbnails on the map"),
      h(
        "span.joined",
        null,
        ["Lasso", "Pan"].map((name) =>
          toggle(name, map.tool === name.toLowerCase(), { tool: name.toLowerCase() }, "Hold Shift for the other"),
        ),
      ),
      h(
        "span.joined",
        null,
        button("−", () => map.zoomBy(1 / 1.6), { "aria-label": "Zoom out" }),
        button("+", () => map.zoomBy(1.6), { "aria-label": "Zoom in" }),
        button("Fit", () => map.reset()),
      ),
    );
    map.element.dataset.tool = map.tool;
  }

  function update(parts) {
    if (parts.header) {
      const { hasFeatures } = parts.header;
      mapPanel.classList.toggle("absent", !hasFeatures);
      fill(
        map.note,
        hasFeatures ? "Laying out the map…" : "For a map, neighbours and searches, give explore features=.",
      );
      if (hasFeatures && !scene.places) setTimeout(() => act("_quietly_start_map"), 150);
    }
    if (parts.header || "problem" in parts) map.forget();
    if (parts.confusion) drawMatrix(parts.confusion);
    if (parts.cards) {
      fill(
        cards,
        parts.cards.cards.map((card) => drawCard(card, parts.cards.sort)),
      );
      drawOverview();
    }
    if (parts.colouring) {
      drawMapBar(parts.colouring);
      fill(
        legend,
        parts.colouring.legend.map(([name, colour]) => h("span.line", null, dot(colour), name)),
      );
    }
    const { kind, key } = scene.opened ?? {};
    for (const card of cards.children) card.ariaPressed = kind === "cluster" && card.dataset.cluster === String(key);
    for (const cell of matrix.querySelectorAll("button"))
      cell.ariaPressed = kind === "cell" && cell.dataset.cell === String(key);
  }

  return { element: h("div.overview", null, h("section.panel", null, cardBar, cards, matrix), mapPanel), update };
}
