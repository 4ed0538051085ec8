// Check with `tsc`; run with `aici run hello.js`.

import { Label, setResult } from "aici";

async function main() {
  await $`A spider has`;
  const answer = new Label();
  const legs = await gen({ regex: / \d{1,2}/, storeVar: "legs" });
  if (Number(legs) !== 8) {
    // Take the answer back.
    await answer.fixedAfter(" 8");
  }
  await $` legs, so it is`;
  const kind = await gen({ options: [" an insect", " an arachnid"] });
  setResult({ legs: Number(legs), kind: kind.trim() });
}

start(main);
