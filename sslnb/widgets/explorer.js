// The explorer: draws the parts that scene.py describes, and passes clicks on to explorer.py as actions.

const MOST_UPLOAD_BYTES = 9e6; // Jupyter's server drops the connection at 10 MB
const count = (number) => number.toLocaleString("en");
const percent = (share) => `${Math.round(100 * share)}%`;
const images = (number) => `${count(number)} image${number === 1 ? "" : "s"}`;
const dot = (colour) => h("i.dot", { style: `background:${colour}` });
const picture = (url) => (url ? h("img", { src: url, alt: "", draggable: "false" }) : h("span.blank", null, "no image"));
const onEnter = (then) => (event) => event.key === "Enter" && then(event);
const leaveOnEnter = onEnter((event) => event.target.blur()); // JupyterLab keeps Enter from ending an edit

function pager(what, { page, pages }, turn) {
  const step = (text, to, name) => button(text, () => turn(to), { "aria-label": `${name} ${what}`, disabled: to < 0 || to >= pages });
  const onchange = (event) => turn(Math.round(event.target.value) - 1);
  const box = h("input", { type: "number", min: 1, max: pages, value: page + 1, "aria-label": `Page of ${what}`, onchange, onkeydown: leaveOnEnter });
  box.style.width = `${String(pages).length + 1.5}ch`;
  return pages > 1 && h("span.pager", null, step("‹", page - 1, "Previous"), box, `of ${count(pages)}`, step("›", page + 1, "Next"));
}

/** Fill a bar again, and give the keyboard back to the control that had it. */
function refill(bar, ...children) {
  const label = bar.contains(document.activeElement) && document.activeElement.getAttribute("aria-label");
  fill(bar, ...children);
  if (label) [...bar.querySelectorAll("[aria-label]")].find((each) => each.ariaLabel === label)?.focus({ preventScroll: true });
}

function render({ model, el }) {
  const act = (name, ...args) => model.send({ do: name, args });
  const map = new FeatureMap(act);
  const [header, exporter, problem, status] = ["bar.header", "bar.exporter", "bar.problem", "status"].map((name) => h(`div.${name}`));
  const [cardBar, cards, matrix, mapBar, legend] = ["bar", "cards", "matrix", "bar", "legend"].map((name) => h(`div.${name}`));
  const [tabs, shelf, tiles, detail] = ["bar", "bar.shelf", "tiles", "detail"].map((name) => h(`div.${name}`));
  const mapPanel = h("section.panel", null, mapBar, map.element, legend);
  const overview = h("div.overview", null, h("section.panel", null, cardBar, cards, matrix), mapPanel);
  const lower = h("div.lower", null, h("section.panel", null, shelf, tiles), detail);
  const root = h("div.sslnb.explorer", null, header, exporter, problem, overview, h("div.bar.tabs", null, tabs, status), lower);
  const scene = { opened: {}, ticked: [] };
  let showsMatrix = true;
  exporter.hidden = true;

  async function search(file) {
    if (!file) return;
    if (file.size > MOST_UPLOAD_BYTES) return fill(status, h("span.error", null, "That file is over 9 MB. Search from a cell: explorer.search(path)"));
    model.send({ do: "_search", args: [file.name] }, undefined, [await file.arrayBuffer()]);
  }
  root.ondragover = (event) => event.preventDefault();
  root.ondrop = (event) => (event.preventDefault(), event.stopPropagation(), search(event.dataTransfer.files[0]));

  function drawHeader({ title, k, key, clusterings, undo, folder, hasFeatures, hasLabels }) {
    const cluster = () => act("cluster", Math.round(kBox.value));
    const kBox = h("input", { type: "number", min: 1, value: k, "aria-label": "Number of clusters", onkeydown: onEnter(cluster) });
    const upload = h("input", { type: "file", accept: "image/*", hidden: true, onchange: () => (search(upload.files[0]), (upload.value = "")) });
    refill(
      header,
      h("b.title.grow", null, title),
      clusterings.length > 1 && menu("Clustering", clusterings, key, (chosen) => act("_switch", chosen)),
      hasFeatures && h("span.joined", null, h("label", null, "k"), kBox, button("Cluster", cluster)),
      hasFeatures && [upload, button("Search by image", () => upload.click(), { title: "Choose an image file, or drop one here" })],
      button("Undo", () => act("undo"), { disabled: !undo, title: undo ? `Undo: ${undo}. Edits are saved in ${folder}` : null }),
      button("Export", () => (exporter.hidden = !exporter.hidden), { class: "primary" }),
    );
    mapPanel.classList.toggle("absent", !hasFeatures);
    fill(map.note, hasFeatures ? "Laying out the map…" : "For a map, neighbours and searches, give explore features=.");
    if (hasFeatures && !map.places) setTimeout(() => act("_quietly_start_map"), 150);
    if (exporter.firstChild) return;
    const chosen = { selection: false, labels: "clusters" };
    const write = () => act("export", file.value, chosen.selection, chosen.labels);
    const file = h("input.grow", { value: "curated.csv", "aria-label": "File name", onkeydown: onEnter(write) });
    const labels = [["clusters", "labelled by cluster name"], ...(hasLabels ? [["original", "with their own labels"]] : [])];
    fill(
      exporter,
      menu("Images to export", [[false, "All but the excluded"], [true, "The selection"]], false, (value) => (chosen.selection = value)),
      menu("Labels to export", labels, "clusters", (value) => (chosen.labels = value)),
      file,
      button("Write list", write),
    );
  }

  function drawProblem(text) {
    const point = () => folder.value && act("relocate", folder.value);
    const folder = h("input.grow", { placeholder: "Where the images are now", "aria-label": "Image folder", onkeydown: onEnter(point) });
    fill(problem, text && [h("span.wide", null, text), folder, button("Look there", point)]);
  }

  function drawCard({ cluster, name, size, colour, tightness, mix, urls }, sort) {
    const [label, share] = mix[0] ?? [];
    const tight = tightness == null ? "" : `tightness ${tightness.toFixed(2)}`;
    const title = [name, images(size), tight, ...mix.map(([each, part]) => `${percent(part)} ${each}`)].filter(Boolean).join("\n");
    return h(
      "button.card",
      { "data-cluster": cluster, title, onclick: () => act("open", cluster) },
      h("span.line", null, dot(colour), h("b.grow", null, name), h("span.quiet", null, count(size))),
      h("span.strip", null, urls.map(picture)),
      label != null && h("span.mix", null, mix.map(([, part, ink]) => h("i", { style: `width:${100 * part}%;background:${ink}` }))),
      h("span.line.quiet", null, h("span.grow", null, label == null || sort === "tightness" ? tight : `${percent(share)} ${label}`)),
    );
  }

  function drawOverview() {
    const { sorts, sort, ascending } = scene.cards, isMatrix = Boolean(scene.confusion) && showsMatrix;
    const tab = (text, value) => button(text, () => ((showsMatrix = value), drawOverview()), { "aria-pressed": String(isMatrix === value) });
    refill(
      cardBar,
      scene.confusion ? h("span.joined", null, tab("Confusion", true), tab("Classes", false)) : h("b", null, "Clusters"),
      h("span.grow"),
      isMatrix ? h("span.quiet", null, "true class down, predicted across") : [
        menu("Sort by", sorts.map((by) => [by, `by ${by}`]), sort, (by) => act("_sort", by, ascending)),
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
    const rows = counts.map((row, y) => [h("span.true", { title: names[y] }, names[y]), row.map((number, x) => cell(number, y, x))]);
    fill(matrix, rows, h("span"), names.map((name) => h("span.predicted", { title: name }, name)));
  }

  function drawMapBar({ by, options }) {
    const toggle = (text, isOn, change, title) => button(text, () => (map.set(change), drawMapBar(scene.colouring)), { "aria-pressed": String(isOn), title });
    refill(
      mapBar,
      menu("Colour by", options.map((each) => [each, `by ${each}`]), by, (chosen) => act("_colour", chosen)),
      h("span.grow"),
      toggle("Images", map.withImages, { withImages: !map.withImages }, "Show thumbnails on the map"),
      h("span.joined", null, ["Lasso", "Pan"].map((name) => toggle(name, map.tool === name.toLowerCase(), { tool: name.toLowerCase() }, "Hold Shift for the other"))),
      h("span.joined", null, button("−", () => map.zoomBy(1 / 1.6), { "aria-label": "Zoom out" }), button("+", () => map.zoomBy(1.6), { "aria-label": "Zoom in" }), button("Fit", () => map.reset())),
    );
    map.element.dataset.tool = map.tool;
  }

  function drawShelf(state) {
    const { title, kind, cluster, key, ticked, orders, order, views, excluded, others } = state;
    const tab = (name) => button(name === "excluded" && excluded ? `excluded (${count(excluded)})` : name, () => act("view", name), { "aria-pressed": String(kind === name) });
    fill(tabs, h("span.quiet", null, "Review"), views.map(tab));
    const onchange = (event) => act("rename", cluster, event.target.value, key);
    const verb = kind === "excluded" ? "Restore" : "Exclude";
    refill(
      shelf,
      cluster == null ? h("b.what", null, title) : h("input.name", { value: title, "aria-label": "Cluster name", title: "Type a name for this cluster", onchange, onkeydown: leaveOnEnter }),
      h("span.quiet.grow", null, images(state.count)),
      orders.length > 0 && menu("Order", orders, order, (chosen) => act("arrange", chosen)),
      others.length > 0 && menu("Merge into", [[null, "Merge into…"], ...others], null, (into) => into != null && act("merge", cluster, into, key)),
      kind === "duplicates" && state.count > 0 && button("Tick copies", () => act("_tick_copies"), { title: "Tick all but the first of each group" }),
      ticked > 0 && button("Untick", () => act("_untick_all")),
      state.count > 0 && button(ticked ? `${verb} ${count(ticked)} ticked` : `${verb} all`, () => act(verb.toLowerCase())),
      pager("images", state, (page) => act("turn", page)),
    );
  }

  function drawTile({ row, url, text, note, group, colour }, canTick) {
    const onchange = (event) => act("_tick", [row], event.target.checked);
    return h(
      "div.tile",
      { "data-row": row },
      h("button", { title: `${text}\n${group}`, onclick: () => act("inspect", row) }, picture(url), note && h("span.note", null, note)),
      canTick && [h("input", { type: "checkbox", "aria-label": `Tick ${text}`, onchange }), h("span.line", null, dot(colour), h("span.grow", null, text))],
    );
  }

  function drawDetail(image) {
    detail.hidden = !image;
    lower.classList.toggle("with-detail", Boolean(image));
    if (!image) return;
    const { row, url, path, name, label, cluster, group, excluded, neighbours } = image;
    const close = button("✕", () => act("inspect", null), { "aria-label": "Close" });
    const heading = h("div.bar", null, h("b.grow", null, label || name || path.split("/").pop()), close);
    if (row == null) return fill(detail, heading, h("div.large", null, picture(url)), h("div.quiet", null, "The image that you searched by"));
    const verb = excluded ? "Restore" : "Exclude";
    fill(
      detail,
      heading,
      h("div.large", null, picture(url)),
      h("div.path", null, path),
      h("div.bar", null, button(group, () => act("open", cluster), { title: "Open its cluster" }), button(verb, () => act(verb.toLowerCase(), [row])), h("span.grow"), neighbours && button("More like it", () => act("_open_neighbours"))),
      neighbours && h("div.neighbours", null, neighbours.map((tile) => drawTile(tile, false))),
    );
  }

  function mark() {
    const { kind, key } = scene.opened;
    for (const card of cards.children) card.ariaPressed = kind === "cluster" && card.dataset.cluster === String(key);
    for (const cell of matrix.querySelectorAll("button")) cell.ariaPressed = kind === "cell" && cell.dataset.cell === String(key);
    for (const tile of tiles.querySelectorAll(".tile")) {
      tile.querySelector("input").checked = scene.ticked.includes(Number(tile.dataset.row));
      tile.classList.toggle("current", Number(tile.dataset.row) === scene.row);
    }
  }

  const painters = {
    header: (part) => (drawHeader(part), map.forget()),
    problem: (part) => (drawProblem(part), map.forget()),
    cards: (part) => fill(cards, part.cards.map((card) => drawCard(card, part.sort))),
    confusion: (part) => part && drawMatrix(part),
    opened: ({ kind }) => kind !== "lasso" && map.set({ lasso: null }),
    shelf: drawShelf,
    tiles: (part) => fill(tiles, part.length ? part.map((tile) => drawTile(tile, true)) : h("div.empty", null, "No images here.")),
    detail: drawDetail,
    row: (row) => map.set({ row }),
    colouring: (part) => {
      drawMapBar(part);
      fill(legend, part.legend.map(([name, colour]) => h("span.line", null, dot(colour), name)));
      map.set({ palette: part.palette });
    },
    places: (bytes) => map.set({ places: new Uint16Array(bytes) }),
    colours: (bytes) => map.set({ colours: new Uint8Array(bytes) }),
    chosen: (bytes) => map.set({ chosen: new Uint8Array(bytes) }),
    typical: (typical) => map.set({ typical }),
    peeks: (part) => map.receive(part),
  };
  const disconnect = connect(model, el, root, painters, (parts) => {
    Object.assign(scene, parts);
    if (parts.cards) drawOverview();
    if (parts.row != null && tiles.matches(":hover")) detail.scrollIntoView({ block: "nearest" });
    mark();
  });
  return () => (disconnect(), map.observer.disconnect());
}

export default { render };
