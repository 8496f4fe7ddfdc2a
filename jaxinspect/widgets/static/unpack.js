/**
 * @param {string} packed Gzipped JSON, in base64, from Python's `pack`.
 * @returns {Promise<any>}
 */
export function unpack(packed) {
  const bytes = Uint8Array.from(atob(packed), (letter) => letter.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}
