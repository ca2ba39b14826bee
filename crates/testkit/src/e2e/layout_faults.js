// Runs in a test's browser, and finds what makes the rendered page hard to read: a sideways scroll,
// and each word or number that is broken over two lines although it would fit on one.

/** A longer word may have to break on a phone. */
const MAX_WHOLE_WORD_LENGTH = 20;

/** @returns {string[]} */
// eslint-disable-next-line no-unused-vars -- The caller appends the call.
function findLayoutFaults() {
  const { scrollWidth, clientWidth } = document.documentElement;
  const faults = scrollWidth > clientWidth ? [`the page is ${scrollWidth} px wide`] : [];
  const [texts, range] = [document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), document.createRange()];
  for (let text = texts.nextNode(); text; text = texts.nextNode()) {
    for (const { 0: word, index } of text.textContent?.matchAll(/[\p{L}\p{N}.]+/gu) ?? []) {
      range.setStart(text, index);
      range.setEnd(text, index + word.length);
      const lines = new Set([...range.getClientRects()].map(({ top }) => Math.round(top)));
      if (lines.size > 1 && word.length <= MAX_WHOLE_WORD_LENGTH) faults.push(`"${word}" is broken`);
    }
  }
  return faults;
}
