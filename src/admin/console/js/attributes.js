// Reads and writes the `name=value` lines that name a client or a request.

/** @param {string} text */
export const nonEmptyLines = (text) => text.split("\n").map((line) => line.trim()).filter(Boolean);

/**
 * @param {string} text
 * @returns {Record<string, string>}
 */
export function parseAttributes(text) {
  const attributes = new Map();
  for (const line of nonEmptyLines(text)) {
    const [name, value] = line.split(/=(.*)/, 2).map((part) => part.trim());
    if (value === undefined) throw new Error("Write each attribute as name=value, such as ip=198.51.100.7.");
    if (attributes.has(name)) throw new Error(`Give ${name} only one value.`);
    attributes.set(name, value);
  }
  return Object.fromEntries(attributes);
}

/** @param {Record<string, string>} attributes */
export const formatAttributes = (attributes) => Object.entries(attributes).map((pair) => pair.join("=")).join("\n");
