// What the browser remembers. Its storage may be full or forbidden, and the console works without.

function store(area) {
  return {
    get(name) {
      try {
        return JSON.parse(window[area].getItem(`keelstore.${name}`));
      } catch {
        return null;
      }
    },
    set(name, value) {
      try {
        window[area].setItem(`keelstore.${name}`, JSON.stringify(value));
      } catch {
        // It is forgotten.
      }
    },
  };
}

export const browserStore = store("localStorage");
export const tabStore = store("sessionStorage");
