// The explorer: draws the parts that scene.py describes, and passes clicks on to view.py as actions.

const MOST_UPLOAD_BYTES = 9e6; // Jupyter's server drops the connection at 10 MB

function render({ model, el }) {
  const act = (name, ...args) => send(model, { do: name, args });
  const map = new FeatureMap(act);
  const [header, exporter, problem, status] = ["bar.header", "bar.exporter", "bar.problem", "status"].map((name) =>
    h(`div.${name}`),
  );
  const scene = {};
  const overview = overviewPanel(act, scene, map);
  const gallery = galleryPanel(act, scene);
  const review = h("div.bar.tabs", null, gallery.tabs, status);
  const root = h("div.sslnb.explorer", null, header, exporter, problem, overview.element, review, gallery.element);
  exporter.hidden = true;

  async function search(file) {
    if (!file) return;
    if (file.size > MOST_UPLOAD_BYTES)
      return fill(status, h("span.error", null, "That file is over 9 MB. Search from a cell: explorer.search(path)"));
    send(model, { do: "_search", args: [file.name] }, [await file.arrayBuffer()]);
  }
  root.ondragover = (event) => event.preventDefault();
  root.ondrop = (event) => (event.preventDefault(), event.stopPropagation(), search(event.dataTransfer.files[0]));

  function drawHeader({ title, k, key, clusterings, undo, folder, hasFeatures, hasLabels, bands }) {
    const cluster = () => act("cluster", Math.round(kBox.value));
    const kBox = h("input", {
      type: "number",
      min: 1,
      value: k,
      "aria-label": "Number of clusters",
      onkeydown: onEnter(cluster),
    });
    const upload = h("input", {
      type: "file",
      accept: !bands && "image/*",
      hidden: true,
      onchange: () => (search(upload.files[0]), (upload.value = "")),
    });
    refill(
      header,
      h("b.title.grow", null, title),
      bands?.names.length > 1 && bandMenus(bands, (chosen) => act("bands", chosen)),
      clusterings.length > 1 && menu("Clustering", clusterings, key, (chosen) => act("_switch", chosen)),
      hasFeatures && h("span.joined", null, h("label", null, "k"), kBox, button("Cluster", cluster)),
      hasFeatures && [
        upload,
        button("Search by image", () => upload.click(), { title: "Choose an image file, or drop one here" }),
      ],
      button("Undo", () => act("undo"), {
        disabled: !undo,
        title: undo ? `Undo: ${undo}. Edits are saved in ${folder}` : null,
      }),
      button("Export", () => (exporter.hidden = !exporter.hidden), { class: "primary" }),
    );
    if (exporter.firstChild) return;
    const chosen = { selection: false, labels: "clusters" };
    const write = () => act("export", file.value, chosen.selection, chosen.labels);
    const file = h("input.grow", { value: "curated.csv", "aria-label": "File name", onkeydown: onEnter(write) });
    const labels = [
      ["clusters", "labelled by cluster name"],
      ...(hasLabels ? [["original", "with their own labels"]] : []),
    ];
    fill(
      exporter,
      menu(
        "Images to export",
        [
          [false, "All but the excluded"],
          [true, "The selection"],
        ],
        false,
        (value) => (chosen.selection = value),
      ),
      menu("Labels to export", labels, "clusters", (value) => (chosen.labels = value)),
      file,
      button("Write list", write),
    );
  }

  function drawProblem(text) {
    const point = () => folder.value && act("relocate", folder.value);
    const folder = h("input.grow", {
      placeholder: "Where the images are now",
      "aria-label": "Image folder",
      onkeydown: onEnter(point),
    });
    fill(problem, text && [h("span.wide", null, text), folder, button("Look there", point)]);
  }

  const painters = {
    header: drawHeader,
    problem: drawProblem,
    opened: ({ kind }) => kind !== "lasso" && map.set({ lasso: null }),
    row: (row) => map.set({ row }),
    typical: (typical) => map.set({ typical }),
    colouring: ({ palette }) => map.set({ palette }),
    places: (bytes) => map.set({ places: new Uint16Array(bytes) }),
    colours: (bytes) => map.set({ colours: new Uint8Array(bytes) }),
    chosen: (bytes) => map.set({ chosen: new Uint8Array(bytes) }),
    peeks: (tiles) => map.receive(tiles),
  };
  const disconnect = connect(model, el, root, painters, (parts) => {
    Object.assign(scene, parts);
    overview.update(parts);
    gallery.update(parts);
  });
  return () => (disconnect(), map.observer.disconnect());
}

export default { render };
