// A request as code to paste. The key is read from the environment, and never shown.

import { base, session } from "./api.js";

export function curl(request) {
  const quote = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const key = session.key ? ' -H "Authorization: Bearer $DSAS_API_KEY"' : "";
  const body = quote(JSON.stringify(request, null, 2));
  return `curl ${quote(`${base}/chat/completions`)}${key} -H 'Content-Type: application/json' -d ${body}`;
}

export function python({ documents, dsas, ...standard }) {
  // JSON's strings and numbers are Python's too. Its three words can only end a line.
  const words = { true: "True", false: "False", null: "None" };
  const literal = (value) =>
    JSON.stringify(value, null, 4)
      .replace(/(true|false|null)(?=,?\n)/g, (word) => words[word])
      .replaceAll("\n", "\n    ");
  const fields = Object.entries({ ...standard, extra_body: { documents, dsas } });
  return `import os

from openai import OpenAI

client = OpenAI(base_url=${JSON.stringify(base)}, api_key=os.environ.get("DSAS_API_KEY", "none"))
reply = client.chat.completions.create(
${fields.map(([name, value]) => `    ${name}=${literal(value)},\n`).join("")})
print(reply.choices[0].message.content)
print(reply.dsas["paragraphs"])`;
}
