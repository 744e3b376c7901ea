// Returns the page's flaws: sideways scrolling, controls without a name, and text below WCAG's contrast of 4.5.
(() => {
  const flaws = new Set();
  const root = document.documentElement;
  if (root.scrollWidth > root.clientWidth) flaws.add(`it is ${root.scrollWidth} px wide in a window of ${root.clientWidth}`);
  if (document.querySelectorAll("h1").length !== 1) flaws.add("it has not exactly one h1");

  const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const luminance = (layers) => {
    for (const colour of layers) {
      canvas.fillStyle = colour;
      canvas.fillRect(0, 0, 1, 1);
    }
    const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map((c) => (c <= 10 ? c / 3294.6 : ((c / 255 + 0.055) / 1.055) ** 2.4));
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const backgrounds = (e) => (e ? [...backgrounds(e.parentElement), getComputedStyle(e).backgroundColor] : []);
  const seen = new Set();
  for (const e of document.body.querySelectorAll(":not(svg *)")) {
    if (!e.checkVisibility()) continue;
    if (e.matches("a, button, input, select, textarea") && !(e.textContent.trim() || e.labels?.length || e.ariaLabel || e.hasAttribute("aria-labelledby"))) {
      flaws.add(`no name: ${e.outerHTML}`);
    }
    if (e.matches(":disabled") || ![...e.childNodes].some((node) => node.nodeType === Node.TEXT_NODE && node.data.trim())) continue;
    const layers = [...backgrounds(e).filter((colour) => colour !== "rgba(0, 0, 0, 0)"), getComputedStyle(e).color];
    if (seen.has(layers.join())) continue;
    seen.add(layers.join());
    const ratio = luminance(layers) / luminance(layers.slice(0, -1));
    if (Math.max(ratio, 1 / ratio) < 4.5) flaws.add(`contrast ${Math.max(ratio, 1 / ratio).toFixed(2)}: ${e.outerHTML.slice(0, 80)}`);
  }
  return [...flaws];
})();
