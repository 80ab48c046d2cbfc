customization: {}
