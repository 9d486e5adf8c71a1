"use strict";
// Names come from users' files, so they enter the page only as text: textContent, title and Option.

const ROW_HEIGHT = 144;
const $ = (id) => document.getElementById(id);
const embedded = (kind) => document.querySelectorAll(`script.${kind}`);
const data = JSON.parse(embedded("data")[0].textContent);
const { sightings, pictures } = data;
const number = (value) => value.toLocaleString("en");

function element(tag, className, text) {
  return Object.assign(document.createElement(tag), { className, textContent: text ?? "" });
}

function notify(text) {
  Object.assign($("notice"), { textContent: text, hidden: false });
}

const addresses = new Map();
function imageAddress(script) {
  if (!addresses.has(script)) {
    const bytes = Uint8Array.from(atob(script.textContent), (letter) => letter.charCodeAt(0));
    addresses.set(script, URL.createObjectURL(new Blob([bytes], { type: "image/jpeg" })));
  }
  return addresses.get(script);
}

// Objects and decisions

const colours = new Map(data.classes.map((name, label) => [name, data.colours[label]]));
const colourOf = (name) => colours.get(name) ?? "#ffffff";
const objects = data.objects.id.map((id, index) => ({
  id,
  detected: data.classes[data.objects.label[index]],
  score: data.objects.score[index],
  position: data.objects.position[index],
  error: data.objects.error[index],
  dimensions: data.objects.dimensions?.[index],
  place: data.objects.place[index],
  rows: [],
}));
sightings.object.forEach((owner, row) => objects[owner]?.rows.push(row));

// A decision is stored under the object's best box, so that it also holds in the page of a later run.
function storageKey(object) {
  const [row] = object.rows;
  return `sora-det ${pictures[sightings.picture[row]].key} ${sightings.box[row]} ${sightings.label[row]}`;
}

let unsaved = false;
function useStorage(action) {
  try {
    return action(localStorage);
  } catch {
    notify("This browser does not keep decisions. Save the layer and the labels before you close the page.");
    return undefined;
  }
}

function load(object) {
  const stored = useStorage((storage) => JSON.parse(storage.getItem(storageKey(object))));
  [object.decision, object.name] = stored ?? ["undecided", object.detected];
  if (!colours.has(object.name)) colours.set(object.name, undefined);
}

function store(object) {
  const kept = useStorage((storage) => {
    if (object.decision === "undecided") storage.removeItem(storageKey(object));
    else storage.setItem(storageKey(object), JSON.stringify([object.decision, object.name]));
    return true;
  });
  unsaved ||= !kept;
}

let listed = [];
let chosen = null;
const changes = [];

function decide(decision, name = chosen?.name) {
  if (!chosen) return;
  const object = chosen;
  changes.push([object, object.decision, object.name]);
  Object.assign(object, { decision, name: decision === "undecided" ? object.detected : name });
  store(object);
  const place = listed.indexOf(object);
  const next = decision === "undecided" ? object : (listed[place + 1] ?? object);
  filter(passes(next) ? next : listed[place - 1]);
}

function undo() {
  if (!changes.length) return;
  const [object, decision, name] = changes.pop();
  store(Object.assign(object, { decision, name }));
  filter(object);
}

// Filters

function passes(object) {
  return (
    object.score >= wanted.score &&
    (wanted.name === undefined || object.name === wanted.name) &&
    (!wanted.decision || object.decision === wanted.decision)
  );
}

const wanted = { score: 0, name: undefined, decision: "" };
let names = [];

function readFilters() {
  wanted.score = Number($("score-filter").value);
  wanted.name = names[$("class-filter").selectedIndex - 1];
  wanted.decision = $("decision-filter").value;
  filter(chosen);
}

function filter(preferred) {
  listed = objects.filter(passes);
  const counts = new Map([...colours.keys()].map((name) => [name, 0]));
  const tally = { accepted: 0, rejected: 0, undecided: 0 };
  for (const object of objects) {
    tally[object.decision] += 1;
    if (object.score >= wanted.score && object.decision !== "rejected") counts.set(object.name, counts.get(object.name) + 1);
  }
  names = [...colours.keys()];
  $("class-filter").replaceChildren(
    new Option("all"),
    ...names.map((name) => new Option(`${name} (${number(counts.get(name))})`, name, false, name === wanted.name)),
  );
  $("reclassify").replaceChildren(
    new Option("Reclassify as"),
    ...names.map((name, index) => new Option(index < 9 ? `${index + 1} ${name}` : name, name)),
    new Option("a new class"),
  );
  $("least-score").textContent = wanted.score.toFixed(2);
  $("tally").textContent =
    `${number(listed.length)} of ${number(objects.length)} objects shown. ` +
    `${number(tally.accepted)} accepted, ${number(tally.rejected)} rejected, ${number(tally.undecided)} undecided.`;
  $("rows").style.height = `${listed.length * ROW_HEIGHT}px`;
  choose(preferred && passes(preferred) ? preferred : listed[0]);
}

// The list, of which only the rows in view exist

const sheets = embedded("sheet");
let rowElements = new Map();

function cropElement(row) {
  const side = data.sheetSide;
  const cell = sightings.crop[row] % side ** 2;
  const name = data.classes[sightings.label[row]];
  const [left, top, right, bottom] = sightings.box[row];
  const [x1, y1, x2, y2, x3, y3] = sightings.polygon?.[row] ?? [left, top, right, top, right, bottom];
  const crop = element("div", "crop");
  crop.title = pictures[sightings.picture[row]].name;
  crop.style.backgroundImage = `url(${imageAddress(sheets[Math.floor(sightings.crop[row] / side ** 2)])})`;
  crop.style.backgroundSize = `${side * 100}%`;
  crop.style.backgroundPosition = [cell % side, Math.floor(cell / side)].map((n) => `${(100 * n) / (side - 1)}%`).join(" ");
  const outline = element("i", "");
  outline.style.width = `${(100 * Math.hypot(x2 - x1, y2 - y1)) / sightings.side[row]}%`;
  outline.style.height = `${(100 * Math.hypot(x3 - x2, y3 - y2)) / sightings.side[row]}%`;
  outline.style.rotate = `${Math.atan2(y2 - y1, x2 - x1)}rad`;
  crop.append(outline, element("span", "", `${sightings.score[row].toFixed(2)} ${name}`));
  return crop;
}

function rowElement(object) {
  const [longitude, latitude] = object.position;
  const count = object.rows.length;
  const facts = element("div", "facts");
  facts.append(
    element("div", "name"),
    element("div", "", `#${object.id}, score ${object.score.toFixed(2)}`),
    element("div", "", count > 1 ? `${count} sightings` : pictures[sightings.picture[object.rows[0]]].name),
  );
  if (latitude !== null) facts.append(element("div", "", `${latitude.toFixed(5)}, ${longitude.toFixed(5)}`));
  else if (data.map.onGround) facts.append(element("div", "", "no position"));
  if (object.error !== null) facts.append(element("div", "", `within ${object.error.toFixed(1)} m`));
  const [length, width, heading] = object.dimensions ?? [];
  if (length) facts.append(element("div", "", `${length.toFixed(1)} × ${width.toFixed(1)} m, ${heading.toFixed(0)}°`));
  facts.append(element("div", "decision"));
  const crops = element("div", "crops");
  crops.append(...object.rows.filter((row) => sightings.crop[row] >= 0).map(cropElement));
  const row = element("div", "row");
  row.append(facts, crops);
  row.onclick = () => choose(object);
  return row;
}

function drawList() {
  const first = Math.max(Math.floor($("list").scrollTop / ROW_HEIGHT) - 1, 0);
  const before = rowElements;
  rowElements = new Map();
  listed.slice(first, first + $("list").clientHeight / ROW_HEIGHT + 4).forEach((object, offset) => {
    const row = before.get(object) ?? $("rows").appendChild(rowElement(object));
    row.className = `row ${object.decision}${object === chosen ? " chosen" : ""}`;
    row.style.top = `${(first + offset) * ROW_HEIGHT}px`;
    row.style.setProperty("--colour", colourOf(object.name));
    Object.assign(row.querySelector(".name"), { textContent: object.name, title: object.name });
    row.querySelector(".decision").textContent = object.decision === "undecided" ? "" : object.decision;
    rowElements.set(object, row);
  });
  for (const [object, row] of before) if (!rowElements.has(object)) row.remove();
}

function choose(object) {
  chosen = object ?? null;
  if (chosen) {
    const list = $("list");
    const top = listed.indexOf(chosen) * ROW_HEIGHT;
    list.scrollTop = Math.min(top, Math.max(list.scrollTop, top + 2 * ROW_HEIGHT - list.clientHeight));
    bringIntoView(chosen.place);
  }
  drawList();
  redraw();
}

function step(rows) {
  choose(listed[Math.min(Math.max(listed.indexOf(chosen) + rows, 0), listed.length - 1)]);
}

// The map

const canvas = $("map");
const view = { x: 0, y: 0, zoom: 1 };
const tiles = [...embedded("tile")].map((script) => Object.assign(new Image(), { onload: redraw, src: imageAddress(script) }));
const footprints = new Path2D();
for (const outline of data.map.footprints) {
  footprints.moveTo(...outline.at(-1));
  for (const point of outline) footprints.lineTo(...point);
}
const size = { width: 0, height: 0 };
const toScreen = ([x, y]) => [(x - view.x) * view.zoom + size.width / 2, (y - view.y) * view.zoom + size.height / 2];
const inView = ([x, y]) => x >= 0 && y >= 0 && x <= size.width && y <= size.height;
const isPlaced = (object) => object.place[0] !== null;

function fit() {
  const corners = data.map.tiles.flatMap(([x, y, width, height]) => [[x, y], [x + width, y + height]]);
  const points = [corners, data.map.footprints.flat(), objects.filter(isPlaced).map((object) => object.place)].flat();
  if (!points.length) return;
  const [[left, right], [top, bottom]] = [0, 1].map((axis) =>
    points.reduce(([low, high], point) => [Math.min(low, point[axis]), Math.max(high, point[axis])], [Infinity, -Infinity]),
  );
  const zoom = 0.94 * Math.min(size.width / (right - left || 20), size.height / (bottom - top || 20));
  Object.assign(view, { x: (left + right) / 2, y: (top + bottom) / 2, zoom });
  redraw();
}

function bringIntoView(place) {
  if (place[0] !== null && !inView(toScreen(place))) [view.x, view.y] = place;
}

function zoomBy(factor, x = size.width / 2, y = size.height / 2) {
  const zoom = Math.min(Math.max(view.zoom * factor, 1e-5), 1000);
  view.x += (x - size.width / 2) * (1 / view.zoom - 1 / zoom);
  view.y += (y - size.height / 2) * (1 / view.zoom - 1 / zoom);
  view.zoom = zoom;
  redraw();
}

let drawing = 0;
function redraw() {
  drawing ||= requestAnimationFrame(() => {
    drawing = 0;
    drawMap();
  });
}

function drawMap() {
  const context = canvas.getContext("2d");
  canvas.width = size.width * devicePixelRatio;
  canvas.height = size.height * devicePixelRatio;
  context.scale(devicePixelRatio, devicePixelRatio);
  context.save();
  context.transform(view.zoom, 0, 0, view.zoom, ...toScreen([0, 0]));
  tiles.forEach((tile, index) => tile.naturalWidth && context.drawImage(tile, ...data.map.tiles[index]));
  Object.assign(context, { strokeStyle: "#ffffff38", lineWidth: 1 / view.zoom });
  context.stroke(footprints);
  context.restore();

  const visible = listed.filter((object) => isPlaced(object) && inView(toScreen(object.place))).reverse();
  const radius = visible.length > 3000 ? 1.5 : visible.length > 300 ? 2.5 : 4;
  for (const object of visible) {
    const [x, y] = toScreen(object.place);
    const square = (half, colour) => {
      context.fillStyle = colour;
      context.fillRect(x - half, y - half, 2 * half, 2 * half);
    };
    if (object.decision === "accepted") square(radius + 2, "#ffffff");
    else if (radius > 2) square(radius + 1, "#000000b0");
    square(object.decision === "rejected" ? radius / 2 : radius, object.decision === "rejected" ? "#888888" : colourOf(object.name));
  }
  if (chosen && isPlaced(chosen)) {
    const circle = (pixels) => {
      context.beginPath();
      context.arc(...toScreen(chosen.place), pixels, 0, 2 * Math.PI);
    };
    circle((chosen.error ?? 0) * view.zoom);
    context.fillStyle = "#6cb6ff50";
    context.fill();
    circle(11);
    for (const [strokeStyle, lineWidth] of [["#000000", 5], ["#ffffff", 2.5]]) Object.assign(context, { strokeStyle, lineWidth }).stroke();
  }
  if (data.map.onGround) {
    const power = 10 ** Math.floor(Math.log10(160 / view.zoom));
    const metres = [5, 2, 1].map((n) => n * power).find((length) => length * view.zoom <= 160) ?? power;
    $("scale").hidden = false;
    $("scale").style.width = `${metres * view.zoom}px`;
    $("scale").firstChild.textContent = metres < 1000 ? `${number(metres)} m` : `${number(metres / 1000)} km`;
  }
}

function chooseAt(x, y) {
  let [nearest, least] = [null, 20];
  for (const object of listed.filter(isPlaced)) {
    const point = toScreen(object.place);
    const distance = Math.hypot(point[0] - x, point[1] - y);
    if (distance < least) [nearest, least] = [object, distance];
  }
  if (nearest) choose(nearest);
}

let drag = null;
canvas.onpointerdown = (event) => {
  canvas.setPointerCapture(event.pointerId);
  drag = { x: event.offsetX, y: event.offsetY, from: { ...view }, moved: false };
};
canvas.onpointermove = (event) => {
  if (!drag) return;
  const [x, y] = [event.offsetX - drag.x, event.offsetY - drag.y];
  drag.moved ||= Math.hypot(x, y) > 4;
  if (drag.moved) Object.assign(view, { x: drag.from.x - x / view.zoom, y: drag.from.y - y / view.zoom });
  redraw();
};
canvas.onpointerup = canvas.onpointercancel = (event) => {
  if (drag && !drag.moved) chooseAt(event.offsetX, event.offsetY);
  drag = null;
};
canvas.onwheel = (event) => {
  event.preventDefault();
  zoomBy(2 ** (-Math.max(-200, Math.min(event.deltaY, 200)) / 250), event.offsetX, event.offsetY);
};

// Saving

function download(name, content) {
  const href = URL.createObjectURL(new Blob([JSON.stringify(content)], { type: "application/json" }));
  Object.assign(document.createElement("a"), { href, download: name }).click();
}

function layer() {
  const features = objects.filter((object) => object.decision !== "rejected").map((object) => ({
    type: "Feature",
    geometry: object.position[0] === null ? null : { type: "Point", coordinates: object.position },
    properties: {
      id: object.id,
      class: object.name,
      score: object.score,
      sightings: object.rows.length,
      error_m: object.error,
      ...(object.dimensions && { length_m: object.dimensions[0], width_m: object.dimensions[1], heading: object.dimensions[2] }),
      decision: object.decision,
      file_name: pictures[sightings.picture[object.rows[0]]].name,
    },
  }));
  return { type: "FeatureCollection", features };
}

// COCO, of the pictures that hold a decision. A rejected box is left out, which makes it background. An undecided one
// is marked as ignored, as is the place of an object that the detector missed in this picture but found in another.
function labels() {
  const decided = objects.filter((object) => object.decision !== "undecided");
  const used = new Set(decided.flatMap((object) => object.rows.map((row) => sightings.picture[row])));
  const ids = new Map(names.map((name, index) => [name, index + 1]));
  const annotations = [];
  function add(picture, [left, top, right, bottom], name, known, polygon) {
    if (!used.has(picture)) return;
    const bbox = [left, top, right - left, bottom - top].map((value) => Number(value.toFixed(1)));
    const annotation = { id: annotations.length + 1, image_id: picture + 1, category_id: ids.get(name), bbox, iscrowd: 0 };
    if (polygon) annotation.segmentation = [polygon];
    if (!known) Object.assign(annotation, { iscrowd: 1, ignore: 1 });
    else if (data.points) {
      const centre = [(left + right) / 2, (top + bottom) / 2];
      Object.assign(annotation, { bbox: [...centre, 0, 0], keypoints: [...centre, 2] });
    }
    annotations.push({ ...annotation, area: annotation.bbox[2] * annotation.bbox[3] });
  }
  sightings.object.forEach((owner, row) => {
    const { decision, name } = objects[owner] ?? { name: data.classes[sightings.label[row]] };
    if (decision !== "rejected") add(sightings.picture[row], sightings.box[row], name, decision === "accepted", sightings.polygon?.[row]);
  });
  for (const [owner, picture, ...box] of data.missed) {
    if (objects[owner].decision !== "rejected") add(picture, box, objects[owner].name, false);
  }
  for (const picture of used) {
    for (const box of pictures[picture].unsearched) add(picture, box, names[0], false);
  }
  const images = [...used].sort((a, b) => a - b).map((index) => {
    const { path, width, height } = pictures[index];
    return { id: index + 1, file_name: path, width, height };
  });
  return { images, annotations, categories: [...ids].map(([name, id]) => ({ id, name })) };
}

// Controls

function reclassify(index) {
  const name = names[index] ?? prompt("The new class's name")?.trim();
  if (!name) return filter(chosen);
  if (!colours.has(name)) colours.set(name, undefined);
  return decide("accepted", name);
}

const buttons = {
  accept: () => decide("accepted"),
  reject: () => decide("rejected"),
  clear: () => decide("undecided"),
  undo,
  fit,
  "zoom-in": () => zoomBy(2),
  "zoom-out": () => zoomBy(0.5),
  "save-layer": () => download("reviewed.geojson", layer()),
  "save-labels": () => {
    const content = labels();
    if (content.images.length) download("labels.json", content);
    else notify("There are no labels to save yet. Accept or reject some objects first.");
  },
};
for (const [id, action] of Object.entries(buttons)) $(id).onclick = action;

const keys = {
  a: buttons.accept,
  r: buttons.reject,
  u: buttons.clear,
  z: undo,
  c: () => {
    $("reclassify").focus();
    $("reclassify").showPicker?.();
  },
  arrowdown: () => step(1),
  arrowup: () => step(-1),
  j: () => step(1),
  k: () => step(-1),
  pagedown: () => step(10),
  pageup: () => step(-10),
  home: () => step(-Infinity),
  end: () => step(Infinity),
};
document.onkeydown = (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.target.matches("select") && event.key.length > 1) return;
  const digit = /^[1-9]$/.test(event.key) && event.key <= names.length;
  const action = digit ? () => reclassify(event.key - 1) : keys[event.key.toLowerCase()];
  if (!action) return;
  event.preventDefault();
  action();
};
for (const id of ["class-filter", "decision-filter"]) {
  $(id).onchange = () => {
    readFilters();
    $("list").focus();
  };
}
$("score-filter").oninput = readFilters;
$("reclassify").onchange = () => {
  reclassify($("reclassify").selectedIndex - 1);
  $("list").focus();
};
$("list").onscroll = drawList;
addEventListener("beforeunload", (event) => unsaved && event.preventDefault());
addEventListener("storage", () => {
  objects.forEach(load);
  filter(chosen);
});
function measure() {
  Object.assign(size, { width: canvas.clientWidth, height: canvas.clientHeight });
  drawList();
  redraw();
}
new ResizeObserver(measure).observe(canvas);

for (const object of objects) {
  object.rows.sort((a, b) => sightings.score[b] - sightings.score[a]);
  load(object);
}
if (data.total > objects.length) notify(`This page holds the best ${number(objects.length)} of ${number(data.total)} objects.`);
$("rows").classList.toggle("single", sightings.object.length === data.total);
measure();
fit();
filter(null);
