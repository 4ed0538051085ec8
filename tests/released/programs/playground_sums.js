import { setVar } from "aici";

async function main() {
  const sums = ["2 + 2", "3 + 4"];
  const sum = sums[await fork(sums.length)];
  await fixed(sum + " =");
  setVar(sum, await gen({ regex: / \d{1,2}/ }));
}

start(main);
