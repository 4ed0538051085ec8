import pyaici.server as aici

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 20},
        "born": {"type": "integer", "minimum": 1000, "maximum": 2100},
    },
    "required": ["name", "born"],
    "additionalProperties": False,
}


async def main():
    await aici.FixedTokens(aici.get_arg(), special=False)
    await aici.FixedTokens("\nAs JSON: ")
    await aici.gen_text(json=SCHEMA, store_var="person")


aici.start(main())
