// Painting the map's points. `places` holds x and y for each row, `colours` an index into `palette`, `chosen` a bit.

const HIDDEN = 255;
const MOST_DISCS = 12000; // beyond this many in sight, points are written straight into pixels

const bitOf = (bits, row) => (bits[row >> 3] >> (7 - (row & 7))) & 1;

/** An empty context for `canvas`, which draws in CSS pixels at the screen's resolution. */
function cleared(canvas, { width, height }) {
  canvas.width = Math.round(width * devicePixelRatio);
  canvas.height = Math.round(height * devicePixelRatio);
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  return context;
}

function rowsWithin({ places, colours }, [x0, y0], [x1, y1]) {
  const rows = new Uint32Array(colours.length);
  let found = 0;
  for (let row = 0; row < colours.length; row++) {
    const x = places[2 * row],
      y = places[2 * row + 1];
    if (colours[row] !== HIDDEN && x >= x0 && x < x1 && y >= y0 && y < y1) rows[found++] = row;
  }
  return rows.subarray(0, found);
}

function drawDiscs(context, { places, colours, chosen, palette, inSight }, { across, down, left, top }) {
  context.strokeStyle = getComputedStyle(context.canvas).color;
  for (const isChosen of [0, 1]) {
    const radius = Math.max(1.3, Math.min(4.5, 80 / Math.sqrt(inSight.length))) + 0.7 * isChosen;
    const paths = palette.map(() => new Path2D());
    for (const row of inSight) {
      if (bitOf(chosen, row) !== isChosen) continue;
      const x = left + places[2 * row] * across,
        y = top + places[2 * row + 1] * down;
      paths[colours[row]].moveTo(x + radius, y);
      paths[colours[row]].arc(x, y, radius, 0, 2 * Math.PI);
    }
    context.globalAlpha = isChosen ? 1 : 0.68;
    paths.forEach((path, colour) => {
      context.fillStyle = palette[colour];
      if (isChosen) context.stroke(path);
      context.fill(path);
    });
  }
}

function drawPixels(context, { places, colours, chosen, palette, inSight }, { across, down, left, top }) {
  const { width, height } = context.canvas,
    ratio = devicePixelRatio;
  const image = context.createImageData(width, height),
    pixels = new Int32Array(image.data.buffer);
  const inks = Int32Array.from(palette, (hex) => parseInt(hex.slice(5) + hex.slice(3, 5) + hex.slice(1, 3), 16));
  const small = Math.round(ratio * (inSight.length < 100000 ? 2 : 1)),
    large = small + Math.round(ratio);
  for (let place = 0; place < inSight.length; place++) {
    const row = inSight[place],
      isChosen = bitOf(chosen, row),
      size = isChosen ? large : small;
    const x = Math.min(width - size, (left + places[2 * row] * across) * ratio) | 0;
    const y = Math.min(height - size, (top + places[2 * row + 1] * down) * ratio) | 0;
    const ink = inks[colours[row]] | ((isChosen ? 255 : 120) << 24);
    for (let line = y * width + x; line < (y + size) * width; line += width)
      for (let at = line; at < line + size; at++) if (isChosen || pixels[at] >= 0) pixels[at] = ink; // opaque is negative
  }
  context.putImageData(image, 0, 0);
}
